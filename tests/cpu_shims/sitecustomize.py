"""Python runs this at start-up. It arranges for `megatron_on_cpu` to run in any process that starts Megatron."""

import atexit
import gc
import importlib.machinery
import sys

# An engine's imports make millions of lasting objects, which the collector would walk many times, and again at exit.
gc.set_threshold(50_000)
atexit.register(gc.freeze)


class AfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "megatron.core.parallel_state":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            initialize = module.initialize_model_parallel

            def initialize_on_cpu(*arguments, **keywords):
                importlib.import_module("megatron_on_cpu")  # Only now: SGLang imports Megatron too.
                initialize(*arguments, **keywords)

            module.initialize_model_parallel = initialize_on_cpu

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, AfterImport)
