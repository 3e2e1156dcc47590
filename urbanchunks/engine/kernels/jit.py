"""The compilation and caching settings of all kernels.

A kernel is called from Python. Its device functions, marked `inline` or `subroutine`, are called
from compiled code only. numba would optimize each of those and emit its machine code, and then do
so again within every caller. Here they stop at LLVM IR, and each kernel is optimized once.
"""

import hashlib
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache, update_wrapper
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from filelock import FileLock, Timeout
from llvmlite import ir
from numba.core import cgutils, compiler
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, type_callable

from urbanchunks.engine.kernels.compilation import compilation
from urbanchunks.engine.kernels.signatures import build_signature

# Compiled code passes numba types, such as SIMD vectors, that Python annotations cannot express.
type CompiledFunction = Callable[..., Any]

# No fastmath: it would remove the NaN checks that find missing samples.
_ERROR_MODEL = "numpy"
_KERNEL_MODULE_PATTERN = re.compile(r"urbanchunks\.\w+\.kernels\.")


class _IRLibrary(JITCodeLibrary):
    """The LLVM IR of a device function, which is only ever linked into its callers."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _register_device_function(
    function: Callable[..., object], *, is_inlined: bool
) -> CompiledFunction:
    @cache
    def compile_to_ir(argument_types: tuple[numba.types.Type, ...]) -> compiler.CompileResult:
        flags = compiler.Flags()
        flags.nrt = flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.error_model, flags.forceinline = _ERROR_MODEL, is_inlined
        contexts = cpu_target.typing_context, cpu_target.target_context
        library = _IRLibrary(cpu_target.target_context.codegen(), function.__qualname__)
        result = compiler.compile_extra(
            *contexts, function, argument_types, None, flags, {}, library=library
        )
        if not is_inlined:
            library.get_function(result.fndesc.llvm_func_name).add_function_attribute("noinline")
        return result

    class Template(AbstractTemplate):
        key = function

        def generic(self, argument_types: Sequence[numba.types.Type], _: object) -> Signature:
            # A literal such as 0 would otherwise get a compiled copy of its own.
            return compile_to_ir(tuple(map(numba.types.unliteral, argument_types))).signature

    infer_global(function, numba.types.Function(Template))

    @lower_builtin(function, numba.types.VarArg(numba.types.Any))
    def emit_call(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> ir.Value:
        result = compile_to_ir(tuple(signature.args))
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, arguments)

    return function


def inline(function: Callable[..., object]) -> CompiledFunction:
    """Mark a device function that is inlined into its callers. It takes no keyword arguments."""
    return _register_device_function(function, is_inlined=True)


def subroutine(function: Callable[..., object]) -> CompiledFunction:
    """Mark a device function that is never inlined. It takes no keyword arguments."""
    return _register_device_function(function, is_inlined=False)


class _ReportingCompiler(compiler.Compiler):
    """numba's default pipeline, which it instantiates only on a cache miss."""

    def define_pipelines(self) -> list[PassManager]:
        compilation.set_thread_active(True)
        return super().define_pipelines()


class _LoadingContext:
    """numba's target context, prepared only as far as loading compiled code requires.

    Its own `refresh` imports every implementation that the compiler has, which takes 0.4 s.
    """

    def refresh(self) -> None:
        rtsys.initialize(cpu_target.target_context)

    def __getattr__(self, name: str) -> object:
        return getattr(cpu_target.target_context, name)


class Kernel:
    """A function that is compiled on its first call, and then loaded from numba's disk cache.

    There is a variant for each dtype of the first argument, and for each set of arguments that are
    `None`. numba compiles no branch under `if argument is not None` for an argument that is `None`.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        update_wrapper(self, function)
        self._function = function
        self._variants: dict[tuple[object, ...], CompiledFunction] = {}
        self._lock = threading.Lock()

    def __call__(self, data: np.ndarray, *other_arguments: object) -> Any:
        """Run the variant for these arguments."""
        key = (data.dtype, *[argument is None for argument in other_arguments])
        if key not in self._variants:
            with self._lock:
                if key not in self._variants:
                    arguments = (data, *other_arguments)
                    signature = build_signature(self._function, data.dtype, arguments)
                    self._variants[key] = self._load(signature, wait=True)
        return self._variants[key](data, *other_arguments)

    def __reduce__(self) -> str:
        return self._function.__qualname__

    def precompile(self, dtype: np.dtype) -> None:
        """Load or compile the variant for `dtype` whose optional arguments are all `None`.

        Returns at once if another process is compiling it.
        """
        signature = build_signature(self._function, dtype)
        key = (dtype, *[argument_type == numba.none for argument_type in signature[1:]])
        with self._lock, suppress(Timeout):
            if key not in self._variants:
                self._variants[key] = self._load(signature, wait=False)

    def _load(self, signature: tuple[numba.types.Type, ...], *, wait: bool) -> CompiledFunction:
        # numba's cache checks only the kernel's own file, so the name has a digest of the others.
        # With the signature in it too, each variant has its own cache files and its own lock.
        source = self._function
        digest = _compute_digest(_compute_source_digest(source.__module__) + str(signature))
        function = FunctionType(source.__code__, source.__globals__)
        function.__qualname__ = f"{source.__qualname__}_{digest}"
        dispatcher = numba.njit(
            function,
            nogil=True,
            error_model=_ERROR_MODEL,
            no_cfunc_wrapper=True,
            pipeline_class=_ReportingCompiler,
        )
        with ExitStack() as stack:
            stack.callback(compilation.set_thread_active, False)
            with suppress(RuntimeError):  # no directory is writable, so each process compiles
                dispatcher.enable_caching()
                lock_path = Path(dispatcher.stats.cache_path, f"{function.__qualname__}.lock")
                stack.callback(_acquire_lock(lock_path, wait=wait).release)
                with global_compiler_lock:
                    if cached := FunctionCache(function).load_overload(
                        signature, _LoadingContext()
                    ):
                        dispatcher.add_overload(cached)
            dispatcher.compile(signature)  # returns at once if it was loaded
        dispatcher.disable_compile()
        return dispatcher


kernel = Kernel


def _acquire_lock(path: Path, *, wait: bool) -> FileLock:
    """Lock a variant's cache files, which concurrent writers could corrupt."""
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise
        compilation.set_thread_active(True)
        lock.acquire()
    except OSError:  # the lock file is another user's, or the filesystem has no locks
        pass
    return lock


@intrinsic
def borrow_arrays(_: object, arrays: numba.types.Type) -> tuple[Signature, Callable[..., ir.Value]]:
    """Return a kernel's argument, an array or a tuple of them, without reference counts.

    The caller keeps it alive. Otherwise each call that passes an array costs two atomic operations.
    """

    def clear_meminfo(
        context: BaseContext, builder: ir.IRBuilder, value_type: numba.types.Type, value: ir.Value
    ) -> ir.Value:
        if isinstance(value_type, numba.types.BaseTuple):
            members = zip(value_type, cgutils.unpack_tuple(builder, value), strict=True)
            return context.make_tuple(
                builder,
                value_type,
                [clear_meminfo(context, builder, *member) for member in members],
            )
        fields = cgutils.create_struct_proxy(value_type)(context, builder, value)
        position = context.data_model_manager[value_type].get_field_position("meminfo")
        return builder.insert_value(value, fields.meminfo.type(None), position)

    def codegen(
        context: BaseContext, builder: ir.IRBuilder, _: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return clear_meminfo(context, builder, arrays, arguments[0])

    return arrays(arrays), codegen


def reshape(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a view of the first elements of a C-contiguous array, with no bounds check.

    numba's own `reshape` and `ravel` add a third of a second to a kernel's compilation.
    """
    return np.ndarray(shape, array.dtype, array)


@type_callable(reshape)
def _type_reshape(_: object) -> Callable[..., numba.types.Array | None]:
    return lambda array, shape: array.copy(ndim=len(shape)) if array.layout == "C" else None


@lower_builtin(reshape, numba.types.Array, numba.types.UniTuple)
def _emit_reshape(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    source = context.make_array(signature.args[0])(context, builder, arguments[0])
    lengths, strides = cgutils.unpack_tuple(builder, arguments[1]), [source.itemsize]
    for length in reversed(lengths[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    view = context.make_array(signature.return_type)(context, builder)
    context.populate_array(
        view,
        data=source.data,
        shape=lengths,
        strides=strides,
        itemsize=source.itemsize,
        meminfo=source.meminfo,
    )
    context.nrt.incref(builder, signature.args[0], arguments[0])
    return view._getvalue()


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


@cache
def _compute_source_digest(module_name: str) -> str:
    """Return a digest of a kernel module's source, and that of the kernel modules it imports."""
    module = sys.modules[module_name]
    imported_names = {
        str(value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", ""))
        for value in vars(module).values()
    }
    dependencies = sorted(
        n for n in imported_names - {module_name} if _KERNEL_MODULE_PATTERN.match(n)
    )
    source = Path(str(module.__file__)).read_text("utf-8")
    return _compute_digest(source + "".join(map(_compute_source_digest, dependencies)))
