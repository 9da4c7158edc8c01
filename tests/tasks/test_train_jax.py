import contextlib
import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from orchestrator.errors import UsageError
from orchestrator.plan.build import build_plan
from tasks.spec import GIB
from tasks.train_jax import model, step
from tests.support import H100, PROJECT, local_device, measure_here, planned_family

CPU = local_device(dtypes=("fp32", "bf16", "fp16"))
TINY = ("vocabulary=100", "width=32", "layers=1", "heads=4", "sequence=16", "micro_batch=2", "steps=3")
LLAMA = ("kv_heads=2", "positions=rotary", "norm=rms", "activation=swiglu", "bias=no", "tied_embeddings=no")


@pytest.fixture(autouse=True, scope="module")
def quickly():
    """Options that halve the compilation of a tiny model, which takes far longer than running it."""
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    older_emitters = {"xla_cpu_use_fusion_emitters": False}
    with contextlib.suppress(RuntimeError):  # a later XLA may lack them
        jax.jit(abs, compiler_options=older_emitters)(1)
        options |= older_emitters
    with mock.patch.dict(step.COMPILER_OPTIONS, cpu=options):
        yield options


def described(*overrides):
    return planned_family("train-jax", *TINY, *overrides).cases(CPU)[0].training


def in_a_process(program, **env):
    """For what depends on how JAX starts. Returns what the program prints, as JSON."""
    command = [sys.executable, "-c", f"from tests.support import *\n{program}"]
    return json.loads(subprocess.check_output(command, cwd=PROJECT, env=os.environ | env))


def test_the_default_is_gpt2_sized_to_the_device():
    def names(device, preset="standard"):
        return [case.name for case in planned_family("train-jax", preset=preset).cases(device) if not case.skip]

    assert planned_family("train-jax").cases(H100)[0].training.parameters == 124_439_808
    assert names(H100) == ["gpt-l12d768v50257-32x1024-bf16-cudnn"]
    t4 = replace(H100, arch="7.5", memory_bytes=15 * GIB, dtypes=("fp32", "fp16"))
    assert names(t4) == ["gpt-l12d768v50257-4x1024-fp16-xla"]
    assert planned_family("train-jax", "sequence=77").cases(H100)[0].training.attention == "xla"  # cuDNN refuses it
    assert names(CPU) == ["gpt-l4d256v8192-4x128-fp32-xla"]
    alone, together = planned_family("train-jax", preset="full").cases(replace(H100, node_devices=8))
    assert (alone.layout, together.layout, together.baseline) == ("parallel", "node", alone.name)
    assert together.name.endswith("-dp8-20+200steps") and len(names(H100, "full")) == 1


def test_a_step_too_large_for_a_tiny_model_to_learn_is_made_smaller_or_skipped():
    tiny = ("vocabulary=64", "width=16", "layers=1", "sequence=16")
    (by_default,) = planned_family("train-jax", *tiny).cases(H100)
    assert (by_default.skip, by_default.training.micro_batch) == (None, 35)
    assert "up to 574 tokens" in planned_family("train-jax", *tiny, "micro_batch=64").cases(H100)[0].skip


def test_whatever_changes_the_rate_changes_the_name():
    changes = [*LLAMA, "vocabulary=128", "width=64", "layers=2", "heads=2", "mlp_width=48", "norm_position=after"]
    changes += ["dtype=fp16", "param_dtype=bf16", "optimizer=lion", "sequence=32", "micro_batch=4", "accumulation=2"]
    changes += ["attention=xla", "steps=4", "bias=yes"]
    assert len({planned_family("train-jax", *TINY, each).cases(H100)[0].name for each in changes}) == len(changes)


def test_a_yaml_file_describes_the_model(tmp_path):
    (tmp_path / "c.yaml").write_text("train-jax: {width: 2048, kv_heads: 8, learning_rate: 1e-3, data_parallel: yes}")
    (case,) = build_plan(config=tmp_path / "c.yaml", families=["train-jax"]).families[0].cases(H100)
    assert (case.training.heads, case.training.kv_heads, case.training.learning_rate) == (32, 8, 0.001)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["heads=7"], "must divide width"),
        (["kv_heads=5"], "must divide heads"),
        (["heads=256", "positions=rotary"], "even head size"),
        (["learning_rate=1"], "learning_rate"),
        (["schedule_steps=50"], "must be fewer"),
    ],
)
def test_bad_settings_are_refused_in_the_plan(overrides, message):
    with pytest.raises(UsageError, match=message):
        planned_family("train-jax", *overrides)


@pytest.mark.parametrize("overrides", [(), LLAMA, ("norm_position=after", "bias=no"), ("norm=rms",)])
def test_the_count_of_parameters_is_the_models(overrides):
    t = described(*overrides)
    assert t.parameters == sum(leaf.size for leaf in jax.tree.leaves(step.parameter_shapes(t)))


@pytest.mark.parametrize("overrides", [(), LLAMA])
def test_flops_agree_with_xlas_own_count(overrides):
    t = described("vocabulary=8192", "width=1024", "layers=2", "sequence=1024", "micro_batch=8", *overrides)
    state = jax.eval_shape(lambda params: step.initial_state(t, params), step.parameter_shapes(t))
    lowered = step.training_step(t, Mesh(jax.devices()[:1], (step.AXIS,))).lower(state, 0, False)
    # XLA also counts the elementwise work.
    assert 1 <= lowered.cost_analysis()["flops"] / t.flops_per_device < 1.01
    assert all(leaf.donated for leaf in jax.tree.leaves(lowered.args_info[0][0]))


@pytest.mark.parametrize(
    "overrides",
    [
        (*LLAMA, "optimizer=lion", "dtype=bf16", "param_dtype=bf16", "accumulation=3", "learning_rate=1e-9"),
        ("norm_position=after", "optimizer=adafactor", "learning_rate=3e-3", "param_dtype=bf16", "steps=1500"),
    ],
)
def test_other_models_and_optimizers_learn(overrides):
    (outcome,) = measure_here(planned_family("train-jax", *TINY, *overrides), CPU).values()
    assert outcome.get("message") is None
    assert outcome["details"]["loss"] == pytest.approx(np.log(100), abs=0.1)
    tokens = 96 if "accumulation=3" in overrides else 32
    assert outcome["details"]["tokens_per_step"] == round(outcome["value"] * outcome["seconds"]) == tokens
    six_nd = 6 * outcome["details"]["parameters"] * outcome["value"] / 1e12
    assert outcome["details"]["tflop_6nd_per_s"] == pytest.approx(six_nd)


def test_accumulated_gradients_are_those_of_the_whole_batch(quickly):
    t = described("accumulation=2")
    params, tokens = step.random_parameters(t, np.asarray), np.random.default_rng(0).integers(100, size=(2, 2, 17))

    def plain_loss(params):
        rows = tokens.reshape(4, 17)
        logits = jnp.inner(*model.Gpt(t).apply(params, rows[:, :-1]))[:, :100]
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:].ravel()).mean()

    def ours_and_plain(params):
        return step.loss_and_gradients(t, params, tokens), jax.value_and_grad(plain_loss)(params)

    both = jax.jit(ours_and_plain, compiler_options=quickly)(params)
    jax.tree.map(lambda ours, plain: np.testing.assert_allclose(ours, plain, atol=2e-6), *both)


def test_no_token_sees_a_later_one(quickly):
    t = described(*LLAMA)
    params, tokens = step.random_parameters(t, np.asarray), np.arange(16)[None]
    apply = jax.jit(lambda *given: model.Gpt(t).apply(*given)[0], compiler_options=quickly)
    changed = np.any(apply(params, tokens) != apply(params, np.where(tokens == 9, 50, tokens)), axis=1)
    assert changed.tolist() == [False] * 9 + [True] * 7


def test_rotated_scores_depend_only_on_distance():
    rows = np.random.default_rng(0).normal(size=(2, 8))
    q, k = (np.array(jax.jit(model.rotate)(np.tile(row, (1, 6, 1, 1))))[0, :, 0] for row in rows)
    assert q[3] @ k[1] == pytest.approx(q[5] @ k[3], abs=1e-5) != pytest.approx(q[5] @ k[1], abs=1e-2)


def test_the_tpus_attention_kernel_agrees_with_xlas(quickly):
    generator = np.random.default_rng(0)
    qkv = [generator.standard_normal((1, 128, heads, 64), np.float32) for heads in (4, 2, 2)]
    attend = jax.jit(model.attend, static_argnums=(3, 4), compiler_options=quickly)
    np.testing.assert_allclose(attend(*qkv, "splash", True), attend(*qkv, "xla", False), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cosine", [0.1, 1, 0.868, 0.55, 0.122, 0.1]),
        ("linear", [0.1, 1, 0.775, 0.55, 0.19, 0.1]),
        ("inverse-sqrt", [0.1, 1, 0.535, 0.408, 0.316, 0.302]),
        ("wsd", [0.1, 1, 1, 1, 0.55, 0.1]),
    ],
)
def test_schedules(name, expected):
    rate = step.schedule(described(f"schedule={name}", "learning_rate=1e-3", "schedule_steps=1100"))
    assert 1e3 * np.array(jax.jit(rate)(np.array([0, 100, 350, 600, 1000, 1100]))) == pytest.approx(expected, abs=1e-3)


def test_data_parallelism_over_four_devices_follows_the_mean_gradient(quickly):
    program = f"""
import functools, jax, numpy as np
from tasks.train_jax import step
step.COMPILER_OPTIONS["cpu"] = {quickly}
jit = functools.partial(jax.jit, compiler_options={quickly})
step.training_step = functools.cache(step.training_step)  # so that it is compiled once
device = local_device(node_devices=4)
family = planned_family("train-jax", *{TINY}, "data_parallel=on")
(outcome,) = measure_here(family, device).values()
(too_many,) = measure_here(family, replace(device, node_devices=8)).values()

t = family.cases(device)[0].training
params = step.random_parameters(t, np.asarray)
mesh = jax.sharding.Mesh(jax.devices(), (step.AXIS,))
state = jit(functools.partial(step.initial_state, t), out_shardings=jax.NamedSharding(mesh, jax.P()))(params)
state, loss = step.training_step(t, mesh).lower(state, np.int32(0), np.False_).compile()(state, np.int32(0), np.False_)
tokens = np.concatenate(jit(jax.vmap(lambda number: step.random_tokens(t, 0, number)))(np.arange(4)), axis=1)
whole_loss, gradients = jit(step.loss_and_gradients, static_argnums=0)(t, params, tokens)
mean, gradient = state.optimizer[1][0].mu["params"]["embedding"], np.array(gradients["params"]["embedding"])
copies = [np.corrcoef(np.ravel(shard.data), gradient.ravel())[0, 1] for shard in mean.addressable_shards]
print(json.dumps([outcome, too_many, len(np.unique(tokens[0], axis=0)), float(loss - whole_loss), copies]))
"""
    outcome, too_many, distinct_rows, loss_error, copies = in_a_process(program, JAX_NUM_CPU_DEVICES="4")
    assert (outcome["status"], outcome["details"]["tokens_per_step"]) == ("ok", 128)
    assert outcome["details"]["node_tokens_per_s"] == pytest.approx(4 * outcome["value"])
    assert (too_many["status"], too_many["message"]) == ("unavailable", "JAX sees 4 of the node's 8 devices")
    assert (distinct_rows, loss_error, copies) == (8, pytest.approx(0, abs=1e-5), pytest.approx([1] * 4))


def test_jax_on_the_cpu_of_a_gpu_node_is_unavailable_and_starts_no_tpu_library():
    program = """
from orchestrator.worker.harness import outcome_of
outcomes = []
for kind in ("cuda", "rocm"):
    try:
        frameworks.open_device("jax", replace(H100, kind=kind))
    except Exception as error:
        outcomes.append(outcome_of(error).columns())
    import jax.extend
    jax.extend.backend.clear_backends()
print(json.dumps([outcomes, "libtpu.so" in Path("/proc/self/maps").read_text()]))
"""
    outcomes, has_libtpu = in_a_process(program, JAX_PLATFORMS="", CUDA_VISIBLE_DEVICES="", ROCR_VISIBLE_DEVICES="")
    assert [(outcome["status"], "CPU" in outcome["message"]) for outcome in outcomes] == [("unavailable", True)] * 2
    assert not has_libtpu


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arguments",
    [
        ("train-jax", *TINY, *LLAMA, "width=256", "sequence=78", "accumulation=2", "dtype=fp16", "optimizer=lion"),
        ("train-jax", *TINY, "sequence=77", "dtype=fp16", "optimizer=adafactor"),
        ("gemm", "implementation=jax", "sizes=[]", "fill=no", "large_size=2064", "sustained_s=0"),
    ],
)
def test_jax_runs_on_the_gpu(arguments):
    program = f"print(json.dumps(measure_here(planned_family(*{arguments}), local_device('cuda'))))"
    outcomes = in_a_process(program, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert {name: o["message"] for name, o in outcomes.items() if o["status"] not in ("ok", "skipped")} == {}
    assert any(outcome["status"] == "ok" for outcome in outcomes.values())
