"""Repairs to Triton's interpreter. None changes what a kernel computes."""

from dataclasses import replace

import triton
import triton.language as tl
from triton.runtime import interpreter


def mend_interpreter():
    _skip_unread_overflow_checks()
    _patch_the_language_once_a_launch()
    _describe_each_type_once()
    if triton.__version__.startswith("3.6."):
        _allow_loop_bounds()


def _skip_unread_overflow_checks():
    """Each sum of integers is done again in 64 bits, for an assertion that is made only under `debug`."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_the_language_once_a_launch():
    """Each call inside a kernel, even of `tl.sum`, searches all of `tl` again for functions to replace."""
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **options):
        modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _describe_each_type_once():
    """Each operation builds, checks and names its operands' types afresh, which takes longer than its arithmetic."""
    new_block, new_tensor, to_numpy = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors, dtypes = {}, {}, {}

    def block(self, element_ty, shape):
        if (key := (element_ty.name, *[getattr(size, "value", size) for size in shape])) not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        self.__dict__ = blocks[key].copy()

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        self.__dict__ = tensors[type.name] | {"handle": handle}

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = to_numpy(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, numpy_dtype


def _allow_loop_bounds():
    """Triton 3.6 makes a loop's bound with `int(array)`, which recent NumPy refuses."""
    usual = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        usual(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch
