"""The tables keep up with the source: it writes, and reads with a default, no foreign name that they do not list."""

import ast
import functools
from pathlib import Path

import pytest

import truestep
from truestep._compat import embedding_names, trl_names  # noqa: F401 (only their adapters import these tables)
from truestep._compat.names import OWNERS

SOURCE = Path(truestep.__file__).parent
DECLARED = {entry.name for owner in OWNERS for entry in owner.names}
# The checker's recorder runs without truestep, and so without the tables.
EXEMPT = ("_compat/", "_check/")
# Documented by Python, torch or the framework.
PUBLIC = {"grad", "grad_dtype", "data", "requires_grad", "ndim", "weight", "step", "param_groups", "is_initialized"}
PUBLIC |= {"_fields", "exceptions", "__name__", "__qualname__", "__module__", "__func__", "__wrapped__", "__dict__"}
PUBLIC |= {"eval", "train", "can_generate", "__cause__", "__self__"}
PUBLIC |= {"__code__", "register_at_fork", "SIGALRM", "SIGCHLD", "SIGURG"}
PUBLIC |= {"__self__", "__len__", "sampler", "batch_sampler"}
PUBLIC |= {"recompile_limit", "tolist", "config"}
PUBLIC |= {"main_input_name", "generation_config", "pad_token_id", "pad_to_multiple_of", "use_cache"}
PUBLIC |= {"forward", "is_sparse", "__index__", "bit_generator", "lower", "upper", "rope_parameters", "rope_scaling"}
PUBLIC |= {"is_encoder_decoder", "router_aux_loss_coef", "num_experts_per_tok", "output_router_logits"}
PUBLIC |= {"__traceback__", "encodings", "control", "auto_find_batch_size", "initialize", "reduceOp", "rootRank"}
# Here all objects but truestep's own are another library's, so a name without an underscore may be private too.
ADAPTERS = ("_engines/", "_optimizers/", "_torch/", "_precision/fused", "integrations/")


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls", "ctx")


def called(node):
    function = getattr(node, "func", None)
    return getattr(function, "id", None) or getattr(function, "attr", None)


def own_names(trees):
    """What truestep's classes define."""
    found = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            found.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            found |= {member.target.id for member in node.body if isinstance(member, ast.AnnAssign)}
    return found


def texts(node, tree):
    """The literals that an expression stands for: itself, or those that its variable is set to or runs over."""
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) else []
    if isinstance(node, ast.Tuple | ast.List):
        return [text for each in node.elts for text in texts(each, tree)]
    if isinstance(node, ast.IfExp):
        return texts(node.body, tree) + texts(node.orelse, tree)
    return [text for value in values_of(node, tree) if not isinstance(value, ast.Name) for text in texts(value, tree)]


def values_of(node, tree):
    return bindings(tree).get(node.id, []) if isinstance(node, ast.Name) else []


@functools.cache
def bindings(tree):
    found, classes = {}, [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    for node in set(ast.walk(tree)).difference(*(each.body for each in classes)):
        value = getattr(node, "iter", None) or getattr(node, "value", None)
        for target in getattr(node, "targets", None) or [getattr(node, "target", None)]:
            if isinstance(target, ast.Name):
                found.setdefault(target.id, []).append(value)
    return found


def is_namespace(node, tree):
    """`vars(x)`, `x.__dict__`, or a variable that holds one."""
    found = [node, *values_of(node, tree)]
    return any(called(each) == "vars" or getattr(each, "attr", None) == "__dict__" for each in found)


def keys_in(tree):
    for node in ast.walk(tree):
        for key in node.keys if isinstance(node, ast.Dict) else [node.key] if isinstance(node, ast.DictComp) else ():
            yield from texts(key, tree)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield from texts(node.slice, tree)


def uses(tree):
    """Each name with its line, and whether it is written past `patch` and `assign`."""
    for node in ast.walk(tree):
        function, found, raw = called(node), [], False
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load) and not is_self(node.value):
            found, raw = [node.attr], True
        elif function in ("hasattr", "setattr", "delattr") or (function == "getattr" and len(node.args) == 3):
            found, raw = texts(node.args[1], tree), function in ("setattr", "delattr")
        elif function in ("get", "pop", "setdefault") and node.args and is_namespace(node.func.value, tree):
            found, raw = texts(node.args[0], tree), function == "setdefault"
        elif function == "update" and is_namespace(getattr(node.func, "value", None), tree):
            found, raw = [*keys_in(node), *filter(None, (each.arg for each in node.keywords))], True
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load) and is_namespace(node.value, tree):
            found, raw = texts(node.slice, tree), True
        elif isinstance(node, ast.Compare) and is_namespace(node.comparators[0], tree):
            found = texts(node.left, tree)
        elif function in ("patch", "wrap", "assign"):
            found = [name for each in node.keywords for name in ([each.arg] if each.arg else keys_in(tree))]
        yield from ((name, node.lineno, raw) for name in found)


def faults(path, tree, own):
    for name, line, raw in uses(tree):
        if name in PUBLIC or name.startswith("_truestep"):
            continue
        if name in DECLARED and raw and (name.startswith("_") or path.startswith(ADAPTERS)):
            yield f"{path}:{line} writes {name} without patch() or assign()"
        elif name not in DECLARED | own and (name.startswith("_") or not raw or path.startswith(ADAPTERS)):
            yield f"{path}:{line} relies on {name}, which no table in _compat lists"


def test_every_foreign_name_is_declared():
    paths = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    trees = {name: ast.parse(path.read_bytes()) for name, path in paths.items() if not name.startswith(EXEMPT)}
    own = own_names(trees.values())
    found = [fault for path, tree in trees.items() for fault in faults(path, tree, own)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "group._new = 1",
        "self._group.new |= 1",
        "del group._new",
        "group._training_state = 1",
        "setattr(group, '_training_state', 1)",
        "getattr(group, '_new', None)",
        "NAME = '_new'\nhasattr(group, NAME)",
        "[getattr(group, name, None) for name in ('_mp_shard', '_new')]",
        "vars(group).pop('_new', None)",
        "own = vars(group)\nown.get('_new')",
        "vars(group).update(_training_state=1)",
        "group.__dict__['_new'] = 1",
        "'_new' in vars(group)",
        "assign(group, _new=1)",
        "settings = {'_new': 1}\npatch(group, **settings)",
    ],
)
def test_each_way_to_rely_on_a_name_is_seen(source):
    assert len(list(faults("_engines/new.py", ast.parse(source), set()))) == 1
