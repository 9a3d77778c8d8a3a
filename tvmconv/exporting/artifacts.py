"""Compiles and links an export's files in the toolchain's directory."""

from collections.abc import Sequence
from pathlib import Path

import tvm
from tvm.target import Target

from tvmconv.compiler.kernel import Kernel, build
from tvmconv.compiler.network_code import NetworkCode, compile_network
from tvmconv.compiler.network_plan import NetworkPlan
from tvmconv.exporting import linkage, names, selftest, sources
from tvmconv.exporting.sources import Function, Layer
from tvmconv.runtime import objects
from tvmconv.runtime.lock import LOCK
from tvmconv.toolchain.c_compiler import Toolchain

_SOURCE_DIRECTORY = Path(__file__).absolute().parent


class ArtifactBuilder:
    """Builds the files of the export `name`."""

    def __init__(self, name: str, target: Target, toolchain: Toolchain) -> None:
        self._name, self._target, self._toolchain = name, target, toolchain
        self._prefix = names.get_private_prefix(name)
        # Compiled first, so that a compiler for another architecture fails before any kernel is built.
        self._object_files = [self._compile(str(_SOURCE_DIRECTORY / "threads.c"))]

    def write_layers(self, layers: Sequence[Layer], tvm_module: bool = False) -> list[Kernel]:
        """Write the header and the libraries, and return each layer's kernel."""
        kernels = [build(layer.op, target=self._target) for layer in layers]
        # `build` returns the same kernel for layers that differ only in their batch, if they match the same records.
        functions_by_kernel: dict[Kernel, list[str]] = {}
        for layer, kernel in zip(layers, kernels, strict=True):
            functions_by_kernel.setdefault(kernel, []).append(layer.function)
        kernel_symbols: dict[str, str] = {}
        tvm_object_files = []
        for index, (kernel, function_names) in enumerate(functions_by_kernel.items()):
            symbol = f"{self._prefix}kernel{index}"
            kernel_symbols |= dict.fromkeys(function_names, symbol)
            with LOCK:
                ir = kernel.module(linkage.ENTRY).inspect_source("ll")
                self._add_object(linkage.create_standalone_object(ir, symbol, self._prefix))
                if tvm_module:
                    object_code = linkage.create_tvm_object(ir, function_names)
                    tvm_object_files.append(self._toolchain.write(f"tvm{index}.o", object_code))
        functions = list(map(sources.describe_layer, layers))
        self._write_libraries(functions, sources.generate_layer_wrappers(functions, kernel_symbols))
        if tvm_module:
            self._toolchain.link(f"{self._name}_tvm.so", tvm_object_files, "-shared")
        return kernels

    def compile_network(self, plan: NetworkPlan) -> NetworkCode:
        def emit_object(module: tvm.runtime.Module, symbol: str) -> bytes:
            return linkage.create_standalone_object(module.inspect_source("ll"), symbol, self._prefix)

        return compile_network(plan, self._target, self._driver_symbol, emit_object, is_packed=False)

    def write_network(self, function: Function, code: NetworkCode) -> None:
        """Write the header and the libraries for the `code` from `compile_network`."""
        for object_code in code.objects:
            self._add_object(object_code)
        self._object_files.append(self._embed_bytes(self._prefix + sources.WEIGHTS_SYMBOL, code.constants))
        self._object_files.append(self._compile(str(_SOURCE_DIRECTORY / "network_call.c")))
        wrapper = sources.generate_network_wrapper(function, self._driver_symbol, code.arena_bytes)
        self._write_libraries([function], wrapper)

    def write_selftest(self, table: selftest.Table) -> None:
        """Link the selftest against the static library."""
        object_files = [
            self._compile(str(_SOURCE_DIRECTORY / "selftest.c")),
            self._compile(self._toolchain.write("table.c", table.source)),
            self._embed_bytes(selftest.DATA_SYMBOL, table.data),
        ]
        self._toolchain.link("selftest", [*object_files, f"lib{self._name}.a"])

    @property
    def _driver_symbol(self) -> str:
        return f"{self._prefix}network"

    def _write_libraries(self, functions: Sequence[Function], wrapper_source: str) -> None:
        name, toolchain = self._name, self._toolchain
        with LOCK:
            self._add_object(objects.compile_ir(objects.CORE, self._target, self._prefix))
        self._object_files.append(self._compile(toolchain.write("wrappers.c", wrapper_source)))
        toolchain.archive(f"lib{name}.a", self._object_files)
        public_symbols = [*(function.name for function in functions), *names.get_thread_functions(name)]
        version_script = toolchain.write("public.map", f"{{ global: {'; '.join(public_symbols)}; local: *; }};\n")
        # nodelete: the pool's workers execute the library's code until the process exits.
        link_options = f"--version-script={version_script}", "-z,nodelete", "-z,defs", f"-soname,lib{name}.so"
        toolchain.link(f"lib{name}.so", self._object_files, "-shared", *(f"-Wl,{option}" for option in link_options))
        toolchain.write(f"{name}.h", sources.generate_header(name, self._target, functions))

    def _add_object(self, object_code: bytes) -> None:
        self._object_files.append(self._toolchain.write(f"code{len(self._object_files)}.o", object_code))

    def _embed_bytes(self, symbol: str, content: bytes) -> str:
        """Return an object file that defines `symbol` as `content`."""
        source = sources.generate_embedding(symbol, self._toolchain.write(f"{symbol}.bin", content))
        return self._compile(self._toolchain.write(f"{symbol}.c", source))

    def _compile(self, source_file: str) -> str:
        prefixes = f"-DTVMCONV_PUBLIC_PREFIX={self._name}_", f"-DTVMCONV_PRIVATE_PREFIX={self._prefix}"
        return self._toolchain.compile(source_file, f"-I{_SOURCE_DIRECTORY}", *prefixes)
