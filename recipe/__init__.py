"""Ready-made jobs: each has a YAML file, and may have a folder with its data preparation and rewards."""

import pkgutil

# The modules in a user's own `recipe/`, such as verl's, can be imported too.
__path__ = pkgutil.extend_path(__path__, __name__)
