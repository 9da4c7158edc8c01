from dataclasses import replace

import pytest
import transformers

from tasks.inference import workload as inference
from tasks.inference.library import Library
from tasks.inference.shapes import BUILT_IN, sizes_of
from tasks.shared.models import read_sizes
from tasks.spec import GIB, WrongResult
from tests.support import H100, local_device, measure_here, planned_family

BRIEF = ("prefill=3x20", "decode=3x20", "measure_s=0.02")
TINY = {"num_hidden_layers": 2, "hidden_size": 32, "vocab_size": 99}
FEW_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}


def test_a_card_gets_the_largest_model_that_fits_it():
    assert [case.name for case in planned_family("inference").cases(H100)] == [
        "prefill-llama-8b-4x2048-bf16",
        "decode-llama-8b-1x1024-bf16",
        "decode-llama-8b-64x1024-bf16",
    ]
    small = planned_family("inference", preset="full").cases(replace(H100, memory_bytes=24 * GIB))
    assert {(case.model, case.skip) for case in small} == {("llama-1b", None)}


def test_a_long_prompt_on_a_cpu_counts_the_scores_that_its_check_holds():
    (case,) = planned_family("inference", "prefill=1x16384", "decode=[]").cases(local_device())
    assert case.memory_bytes > 20 * GIB  # a quarter as many tokens were measured to take 1.3 GiB


def test_the_largest_model_has_the_published_size_of_llama_3_1_8b():
    read, sizes = read_sizes(transformers.LlamaConfig(**BUILT_IN["llama-8b"])), sizes_of("llama-8b")
    assert read.parameters == 8_030_261_248
    assert (sizes.layer_weights + sizes.head_weights, sizes.attention_width) == (read.matrix_weights, 32 * 4096)


def test_prefill_counts_every_token_and_decoding_one_for_each_sequence():
    prefill, decode = measure_here(planned_family("inference", *BRIEF), local_device(memory_gb_per_s=50)).values()
    assert (prefill["value"] * prefill["seconds"], decode["value"] * decode["seconds"]) == pytest.approx((60, 3))
    assert decode["share_of_peak"] == pytest.approx(decode["gb_per_s"] / 50)
    assert prefill["share_of_peak"] == pytest.approx(prefill["tflops"] / prefill["peak_tflops"])


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(**TINY, n_head=2, bos_token_id=0, eos_token_id=0),
        transformers.Gemma3TextConfig(**TINY, intermediate_size=32, head_dim=8, sliding_window=8),
        transformers.MambaConfig(**TINY),
    ],
    ids=["gpt2", "sliding window", "recurrent"],
)
def test_any_model_of_transformers_repeats_the_same_step(tmp_path, config):
    config.save_pretrained(tmp_path)
    rows = measure_here(planned_family("inference", f"model={tmp_path}", *BRIEF), local_device())
    assert [(row["status"], row["details"]["logit_error"] < 1e-4) for row in rows.values()] == [("ok", True)] * 2


def named(folder, config, *settings):
    config.save_pretrained(folder)
    return planned_family("inference", f"model={folder}", *BRIEF, *settings)


def test_a_sliding_window_counts_only_the_tokens_within_it(tmp_path):
    def flops(window):
        config = transformers.MistralConfig(**TINY, **FEW_HEADS, sliding_window=window)
        cases = named(tmp_path / str(window), config).cases(local_device())
        return [inference.workload(case, local_device()).flops for case in cases]

    for_one_key = 3 * 4 * 2 * 32  # three sequences, and two products in each of two layers
    spared = [full - sliding for full, sliding in zip(flops(None), flops(8), strict=True)]
    assert spared == [for_one_key * 12**2 / 2, for_one_key * 12]


def test_a_batch_of_a_mixture_of_experts_has_distinct_sequences_and_claims_no_bytes(tmp_path, monkeypatch):
    prompts, fill = [], Library.fill_cache
    monkeypatch.setattr(Library, "fill_cache", lambda self, text: prompts.append(text) or fill(self, text))
    family = named(tmp_path, transformers.MixtralConfig(**TINY, **FEW_HEADS), "prefill=[]", "decode=1x20,5x20")
    one, five = measure_here(family, local_device(memory_gb_per_s=50)).values()
    assert (one["status"], five["status"], len(prompts[1].unique(dim=0))) == ("ok", "ok", 5)
    assert one["gb_per_s"] and not five["gb_per_s"]
    assert five["share_of_peak"] == pytest.approx(five["tflops"] / five["peak_tflops"])


def test_a_named_model_is_skipped_on_a_shape_that_would_outgrow_the_memory(tmp_path):
    family = named(tmp_path, transformers.MistralConfig(**TINY, **FEW_HEADS), "prefill=1x131072", "decode=[]")
    (row,) = measure_here(family, local_device()).values()
    assert row["status"] == "skipped" and "GiB are usable" in row["message"]


def test_a_model_that_states_no_number_of_layers_is_sized(tmp_path):
    case = named(tmp_path, transformers.BltConfig()).cases(H100)[0]
    assert inference._sizes_if_it_fits(case, H100).layer_weights > 1e9


def test_a_model_that_is_not_there_blames_no_device(tmp_path):
    rows = measure_here(planned_family("inference", f"model={tmp_path}", *BRIEF), local_device())
    assert {row["status"] for row in rows.values()} == {"unavailable"}


def test_a_cache_that_loses_one_sequences_values_is_a_wrong_result(monkeypatch):
    def filling(self, prompts, fill=Library.fill_cache):
        cache_bytes = fill(self, prompts)
        self._keys_and_values[1][2] = 0
        return cache_bytes

    monkeypatch.setattr(Library, "fill_cache", filling)
    workload = inference.workload(planned_family("inference", *BRIEF).cases(local_device())[1], local_device())
    workload.step()
    with pytest.raises(WrongResult, match="logits differ from transformers'"):
        workload.check()


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["llama-8b", "llama-1b"])
def test_our_engine_passes_on_the_gpu_in_both_types(model):
    family = planned_family("inference", f"model={model}", "dtypes=bf16,fp8", "measure_s=0.1")
    rows = measure_here(family, local_device("cuda")).values()
    assert [(row["status"], row["details"].get("engine")) for row in rows] == [("ok", "fleetmark")] * 6


@pytest.mark.gpu
def test_another_model_runs_through_transformers_on_the_gpu(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    rows = measure_here(planned_family("inference", f"model={tmp_path}", *BRIEF), local_device("cuda")).values()
    assert [(row["status"], row["details"].get("engine")) for row in rows] == [("ok", "transformers")] * 2
