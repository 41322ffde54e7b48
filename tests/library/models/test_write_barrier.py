"""The barrier lives in torch's dispatcher, which is the same for every device.

It changes torch for the whole process, so each test has a program of its own.
"""

import textwrap

import pytest

pytestmark = pytest.mark.slow

START = """
import copy, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from shmtensor._models.torch import write_barrier
if not hasattr(torch.library, "get_kernel"):
    sys.exit(say("too old"))
heard = []
write_barrier.install(lambda written, name: heard.append(name))
x = torch.ones(4, 4)

def outcome(code, is_marked):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    for each in model.parameters():
        each.grad = torch.ones_like(each)
        if is_marked:
            write_barrier.mark(each)
    heard.clear()
    names = globals() | {"model": model, "w": model.weight}
    with torch.no_grad():
        exec(code, names)
    return repr((names.get("y"), model.weight.tolist(), model.weight._version))

def check(cases, are_writes):
    for code in cases:
        plain = outcome(code, is_marked=False)
        assert outcome(code, is_marked=True) == plain, code
        assert bool(heard) == are_writes, code
"""
WRITES = [
    "w *= 2",
    "w.data.add_(1)",
    "w.detach()[0].zero_()",
    "w.t()[x > 0] = 2",
    "w.view(torch.int32).remainder_(3)",
    "w.data.resize_(20)",
    "torch.empty(0).set_(w.data).zero_()",
    "w.copy_(w[0].clone())",
    "torch.add(x, x, out=w)",
    "torch._foreach_mul_([w], 0.5)",
    "with torch.inference_mode(): w[0].clamp_(0, 1)",
    "nn.init.kaiming_normal_(w)",
    "nn.init.orthogonal_(w)",
    "model.load_state_dict(nn.Linear(4, 4).state_dict())",
    "F.embedding(torch.tensor([0]), w, max_norm=0.1)",
    "torch.optim.Adam([w], fused=True).step()",
    "torch.jit.CompilationUnit('def f(a):\\n  return a.relu_()\\n').f(w)",
    "dist.broadcast(w, 0)",
    "nn.parallel.DistributedDataParallel(model)",
]
READS = [
    "model.load_state_dict(model.state_dict())",
    "w.data.set_(x)",
    "y = model(x), w.half(), w.clone().add_(1), x.clone().copy_(w), w.data.t_()",
    "y = w.new_tensor([1]), w.new(3).shape, isinstance(w, torch.FloatTensor)",
    "y = F.dropout(w), torch.randn_like(w), F.scaled_dot_product_attention(*[w[None]] * 3)",
    "y = torch.vmap(lambda r: F.dropout(r).mul_(2) @ w, randomness='different')(x)",
    "y = torch.func.grad(lambda r: model(r).sum())(x)",
    "y = copy.deepcopy(model).weight.add_(1)",
    "y = 2**w, w**2, 1 - w, 1 / w, w % 2, w // 2, torch.float_power(2, w), torch.xlogy(2, w)",
    "y = torch.remainder(2, w), torch.where(w > 0, w, 0.0), w.copysign(-1), w.clamp(0, 1)",
    "y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (w,))",
    "y = torch.compile(model, backend='aot_eager')(x)",
]


def finish(run, code):
    said = run(None, START + textwrap.dedent(code) + "\nsay('done')", launcher=None).finish()
    if said == "too old":
        pytest.skip("this torch cannot have the barrier")
    assert said == "done"


def test_each_way_to_write_is_heard_and_has_its_usual_result(run):
    code = f"""
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        check({WRITES!r}, are_writes=True)
        dist.destroy_process_group()
    """
    finish(run, code)


def test_no_read_is_taken_for_a_write_or_changes_its_result(run):
    finish(run, f"check({READS!r}, are_writes=False)")
