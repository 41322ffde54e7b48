"""Below `shmtensor-ctl run`, a model is interned when it first computes without gradients."""

import subprocess
import sys

import pytest

from tests.harness import slow_except, wait_until
from tests.library.run.conftest import NET_BYTES

pytestmark = pytest.mark.timeout(600)

# Each defines `ways`, which yields models, each with a function that calls it. The plain run of a
# program comes first, and saves the files.
PROGRAMS = {
    "torch": """
        from safetensors.torch import load_file, save_file
        if not os.path.exists("saved"):
            torch.save(net().state_dict(), "saved")
            torch.save(net(), "whole")
            save_file(net().state_dict(), "safe")
            torch.jit.script(net()).save("script")
            torch.jit.script(net()).save("script2")
        def loaded(weights):
            model = net()
            model.load_state_dict(weights)
            return model
        def ways():
            yield loaded(torch.load("saved")), torch.no_grad()(lambda model: model(X))
            yield loaded(load_file("safe")), torch.inference_mode()(lambda model: model.forward(X))
            yield torch.load("whole", weights_only=False).requires_grad_(False), lambda m: m(X)
            yield loaded(torch.load("saved")).bfloat16(), torch.no_grad()(lambda m: m(X.bfloat16()))
            yield torch.jit.load("script"), torch.no_grad()(lambda model: model(X))
            yield torch.jit.load("script2"), torch.no_grad()(lambda model: model.forward(X))
            yield torch.jit.trace(net(), X, check_trace=False), torch.no_grad()(lambda m: m(X))
            yield nn.Linear(512, 512), torch.no_grad()(lambda model: model.forward(X))
            yield copy.deepcopy(nn.GRU(512, 64)), torch.no_grad()(lambda model: model(X)[0])
    """,
    "libraries": """
        import lightning
        from torchao.quantization import Int8WeightOnlyConfig, quantize_
        class Lit(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = net()
            def forward(self, x):
                return self.net(x)
        if not os.path.exists("lit.ckpt"):
            version = {"pytorch-lightning_version": lightning.__version__}
            torch.save({"state_dict": Lit().state_dict()} | version, "lit.ckpt")
            torch.export.save(torch.export.export(net(), (X,)), "exported.pt2")
        def ways():
            call = torch.no_grad()(lambda model: model(X))
            yield Lit.load_from_checkpoint("lit.ckpt"), call
            yield torch.export.load("exported.pt2").module(), call
            model = net()
            quantize_(model, Int8WeightOnlyConfig())
            yield model, call
    """,
    "compiled": """
        from torch._dynamo.utils import counters
        def counted(function):
            def call(model):
                result = torch.no_grad()(function)(model)
                counts = [counters["stats"]["unique_graphs"], len(counters["graph_break"])]
                return torch.cat([result.flatten(), torch.tensor(counts)])
            return call
        @torch.compile(backend="eager", fullgraph=True)
        def function(model):
            return nn.Softmax(1)(model.to("cpu")(X))
        def ways():
            yield torch.compile(net(), backend="eager", fullgraph=True), counted(lambda m: m(X))
            yield net(), counted(function)
            yield net(), counted(function)  # a later model reuses the graph
            model = net()
            model.compile(backend="eager")
            model(X)  # a first call with gradients
            yield model, counted(lambda model: model(X))
    """,
}
COMPUTE = """
        torch.manual_seed(1)
        models = []
        results = []
        for model, call in ways():
            models.append((model, call))
            results.append(digest(call(model)))
        results += [digest(call(model)) for model, call in models]
        say(results)
        say([private(model) for model, _ in models])
        say([our_calls(lambda: call(model)) for model, call in models])
        pause()
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROGRAMS)
def test_programs_hold_one_copy_and_compute_the_same(daemon, client, unedited, kind):
    code = PROGRAMS[kind] + COMPUTE
    expected = unedited(code, flags=None).hear()
    programs = [unedited(code, ["--require"]) for _ in range(2)]
    for program in programs:
        assert program.hear() == expected
        assert not any(program.hear())
        assert not any(program.hear())
    holders = [{holder.pid for holder in entry.holders} for entry in client.list(all=True)]
    assert holders == [{each.pid for each in programs}] * (len(expected) // 2)
    for program in programs:
        program.finish()
    daemon.wait_until_empty()


@pytest.mark.slow
def test_a_model_is_interned_again_after_each_change_and_saves_as_it_would(client, unedited):
    code = """
        import io
        def saved(model):
            file = io.BytesIO()
            torch.save(model, file, _use_new_zipfile_serialization=True)
            return hashlib.sha256(file.getvalue()).hexdigest()
        model = net()
        say(saved(model))
        model(X)
        stages = [len(private(model))]
        for change in (model.eval, model.double, lambda: model.load_state_dict(net().state_dict())):
            change()
            with torch.no_grad():
                model(X.to(next(model.parameters()).dtype))
            stages.append(len(private(model)))
        model.to("cpu")
        tables = {type(each._parameters).__name__ for each in model.modules()}
        say([stages, list(tables)])
        pause()
    """
    plain = unedited(code, flags=None)
    program = unedited(code)
    assert program.hear() == plain.hear()
    assert program.hear() == [[4, 0, 0, 0], ["dict"]]
    wait_until(lambda: client.stats().num_entries == 1)


@pytest.mark.parametrize("evaluated", slow_except(["model"], ["model", "copy.deepcopy(model)"]))
def test_a_trainer_computes_the_same_and_lets_go(daemon, unedited, evaluated):
    code = f"""
        import shmtensor._models.interning as interning
        calls = []
        intern = interning.intern
        interning.intern = lambda *args, **options: calls.append(1) or intern(*args, **options)
        model = net()
        losses = []
        for _ in range(12):
            model(X).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
                losses.append(digest({evaluated}(X)))
        say(losses)
        say(len(calls))
        pause()
    """
    plain = unedited(code, flags=None)
    program = unedited(code)
    assert program.hear() == plain.hear()
    assert program.hear() == (1 if evaluated == "model" else 3)
    daemon.wait_until_empty()
    program.finish()


@pytest.mark.slow
def test_the_compiler_never_meets_a_wire(unedited):
    code = """
        from torch._dynamo.utils import counters
        exported = torch.export.export(net(), (X,), strict=True)
        make = torch.compiler.disable(net)
        @torch.compile(backend="eager")
        def function():
            return make()(X)
        with torch.no_grad():
            results = [digest(exported.module()(X)), *(digest(function()) for _ in range(3))]
        say([results, counters["stats"]["unique_graphs"], len(counters["graph_break"])])
    """
    plain = unedited(code, flags=None)
    assert unedited(code).hear() == plain.hear()


@pytest.mark.slow
def test_a_method_that_computes_counts_as_a_call_and_one_that_loads_does_not(unedited):
    program = unedited("""
        class Table(nn.Module):
            def __init__(self):
                super().__init__()
                self.rows = nn.Parameter(torch.empty(512, 512))
            @property
            def device(self):
                return self.rows.device
            def width(self, axis):
                return self.rows.shape[axis]
            def fill(self, value):
                self.rows.fill_(value / self.width(1))
            def set_row(self, index):
                self.rows[index] = X[0]
            def score(self, x):
                return x @ self.rows
        for mode, model in ((torch.no_grad, Table().eval()), (torch.inference_mode, Table())):
            with mode():
                model.fill(1), model.set_row(0), model.device
                before = private(model)
                model.score(X)
                say([len(before), len(private(model)), our_calls(lambda: model.score(X))])
    """)
    assert [program.hear(), program.hear()] == [[1, 0, 0]] * 2


def test_a_receiver_writes_to_the_senders_model_as_in_plain_torch(daemon, unedited):
    program = unedited("""
        import torch.multiprocessing as mp
        model = net()
        with torch.no_grad():
            model(X)
        say(len(private(model)))
        queue = mp.get_context("fork").SimpleQueue()
        if not os.fork():
            for weight in queue.get().parameters():
                weight.data.fill_(7)
            os._exit(0)
        queue.put(model)
        os.wait()
        say([weight.unique().tolist() for weight in model.parameters()])
        pause()
    """)
    assert program.hear() == 0
    assert program.hear() == [[7]] * 4
    daemon.wait_until_empty()


@pytest.mark.slow
def test_forked_workers_add_no_copy(client, unedited):
    program = unedited("""
        served = net().eval()
        trained = net()
        if os.fork():
            os.wait()
        else:
            with torch.no_grad():
                served(X), trained(X)
            say([len(private(served)), len(private(trained))])
            pause()
    """)
    assert program.hear() == [0, 4]
    assert [entry.nbytes for entry in client.list(all=True)] == [NET_BYTES]
    program.finish()


@pytest.mark.slow
def test_from_pretrained_leaves_no_copy_that_a_plain_run_would_not_have(client, unedited):
    program = unedited("""
        import gc, peft, transformers as hf
        from torchao.quantization import Int8WeightOnlyConfig, quantize_
        from shmtensor._run import status
        gc.freeze = lambda: None  # which tests/startup calls at each import, for models too
        sizes = dict(hidden_size=256, intermediate_size=512, num_attention_heads=2, vocab_size=99)
        hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained("llama")
        def load(**options):
            return hf.LlamaForCausalLM.from_pretrained("llama", **options)
        def quantized(model):
            quantize_(model, Int8WeightOnlyConfig())
            return model
        def merged(model, *prompts):
            settings = peft.LoraConfig(init_lora_weights=False, target_modules="all-linear")
            model = peft.get_peft_model(model, settings)
            for prompt in prompts:
                model.generate(prompt, max_new_tokens=1)
            return model.merge_and_unload()
        for make in (
            load,
            lambda: load(dtype="float32"),
            lambda: load().half(),
            lambda: quantized(load(dtype="bfloat16")),
            lambda: merged(load()),
            lambda: merged(load(dtype="bfloat16")),
            lambda: merged(load(), torch.tensor([[1]])),
        ):
            model = make()
            with status._reporter.in_torch:
                pass  # a merge shows when its wrappers die, and a survey under way may have them
            model.generate(torch.tensor([[1, 2]]), max_new_tokens=1)
            gc.collect()
            say(sum("proj" in name for name in private(model)))
            pause()
            del model
    """)
    values = 4 * 256 * 256 + 3 * 256 * 512
    for private, width in ((7, 0), (7, 0), (0, 2), (0, 1), (0, 4), (0, 2), (0, 4)):
        assert program.hear() == private
        wait_until(lambda: client.stats().used_bytes // values == width)  # noqa: B023
        program.resume()
    program.finish()


@pytest.mark.slow
def test_a_model_that_is_collected_while_it_is_measured_is_freed(client, unedited):
    program = unedited("""
        import gc, threading
        from shmtensor._run import status
        gc.disable()
        model = net()
        model.cycle = [model]
        torch.no_grad()(model)(X)
        measuring, collected = threading.Event(), threading.Event()
        survey = status.WeightSurvey
        def slow_survey(*arguments):
            measuring.set()
            collected.wait()
            return survey(*arguments)
        status.WeightSurvey = slow_survey
        measuring.wait()
        del model
        gc.collect()
        say("collected")
        pause()
        collected.set()
        pause()
    """)
    program.hear()
    assert client.stats().used_bytes >= NET_BYTES
    program.resume()
    wait_until(lambda: client.stats().used_bytes == 0)
    program.finish()


def test_a_program_without_torch_imports_nothing_of_ours(daemon):
    code = "import sys; print(*sorted(sys.modules))"
    plain = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert daemon.ctl("run", sys.executable, "-c", code).stdout == plain
