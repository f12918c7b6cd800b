"""Writers of tiny random models, one module for each family that the product has no tiny model of."""
