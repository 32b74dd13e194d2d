"""`torch.compile`, with Inductor writing Triton kernels for the CPU."""

from tests.support import run_python

TRAINING_STEP = """
    import torch
    from knobs.backends import cpu

    cpu.activate()
    torch.manual_seed(0)
    layers = torch.nn.Embedding(50, 24), torch.nn.LayerNorm(24), torch.nn.GELU(), torch.nn.Linear(24, 11)
    model, tokens, labels = torch.nn.Sequential(*layers), torch.randint(50, (37,)), torch.randint(11, (37,))

    def loss():
        return torch.nn.functional.cross_entropy(model(tokens).tanh().cumsum(1), labels)

    def step(loss):
        value = loss()
        return value, torch.autograd.grad(value, list(model.parameters()))

    with torch._inductor.config.patch(cpu_backend="triton", compile_threads=2):
        torch.testing.assert_close(step(torch.compile(loss)), step(loss))
        launches = cpu.launch_count()

        memory = torch.zeros(24)
        torch.compile(lambda view: view.as_strided((3,), (3,), 1).add_(1).sum())(memory[::2])
        assert memory.nonzero().flatten().tolist() == [1, 4, 7] and cpu.launch_count() > launches
    print(launches)
"""


def test_a_small_model_trains_under_torch_compile_and_inductor_may_write_to_a_views_gaps(tmp_path):
    done = run_python(TRAINING_STEP, env={"TORCHINDUCTOR_CACHE_DIR": tmp_path, "KNOBS_RUNTIME_BACKEND": None})
    assert int(done.stdout) >= 4
