import json
import pickle
import subprocess
import sys

import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from tests.support import EPS32, ROOT, Output, ampclas, assert_identical, covering_pairs

LAST = "checkpoints/last.safetensors"
SHORT = ["train.max_steps=10", "train.batch_size=16", "device=cpu", "amp.loss_scale.init=1024"]
SHORT += ["eval.batch_size=100"]
SMALL = [*SHORT, "model.width=3"]
PRECISIONS = {
    "fp32": ["amp.level=O0"],
    "float16": ["amp.dtype=float16", "amp.master_grad=true"],
    "bfloat16": ["amp.dtype=bfloat16", "amp.master_grad=true"],
}
STAGES = ["stage1", "stage2", "stage3"]
SHARDINGS = covering_pairs(PRECISIONS, STAGES, ["", "+offload"])
EVERYTHING = ["train.accumulate=3", "optimizer.clip_norm=0.5", "train.ema_decay=0.9", "amp.master_grad=true"]
EVERYTHING += ["train.activation_checkpointing=true"]
VIT = ["model=timm", "model.name=test_vit", "+model.args.patch_size=4", "+model.args.depth=2"]
RECIPES = {
    "cnn": [
        *SMALL,
        *EVERYTHING,
        "optimizer=momentum",
        "amp.fp32_modules=[conv2]",
        "amp.custom_black_list=[linear]",
    ],
    "vit": [
        *SHORT,
        *EVERYTHING,
        *VIT,
        "optimizer=rmsprop",
        "optimizer.clip_tensor_norm=0.2",
        "amp.use_promote=false",
    ],
    "O1": [*SMALL, *EVERYTHING, "amp.level=O1", "amp.dtype=float16", "model.freeze=[conv1,norm1]"],
    "OD": [*SHORT, "amp.level=OD", "model=custom", "model._target_=tests.models.WithSpareLayer"],
}
# Of 1,438 images, the last batch has 2: one for each rank. All validation images fall to rank 0.
NO_NORM = ["model=custom", "model._target_=tests.models.Plain", "amp.level=O0", "optimizer=momentum"]
NO_NORM += ["train.epochs=2", "device=cpu", "eval.batch_size=400", "data.train_transforms=[flip]"]
OVERFLOW = ["model=custom", "model._target_=tests.models.FailsOnRankOne", "+model.batches=[3]", *SHORT[1:]]
OVERFLOW += ["amp.dtype=float16", "schedule=constant", "distributed.find_unused_parameters=false"]
# An epoch has two full batches and a short one.
COMPILED = ["model=custom", "model._target_=tests.models.Blocks", "amp.level=O1", "optimizer=momentum"]
COMPILED += ["amp.custom_black_list=[linear]", "train.epochs=2", "device=cpu", "optimizer.clip_norm=0.1"]
RESUMED = [*SMALL[1:], "schedule=constant", "train.ema_decay=0.9", "amp.master_grad=true"]
OWN = [*SMALL, *EVERYTHING, "amp.dtype=float16", "loss=custom", "loss._target_=tests.own_parts.Tempered"]
OWN += ["optimizer=custom", "optimizer._target_=torch.optim.NAdam", "optimizer.layer_decay=0.5"]
OWN += ["schedule=constant", "train.max_steps=4", "train.log_every=1"]
OWN += ["callbacks=[tests.own_parts.Recorder,{_target_:tests.own_parts.Fingerprint,every_rank:true}]"]
HEALED = ["model=custom", "model._target_=tests.faults.Late", "+model.fault=conv", "+model.start=6"]
HEALED += [
    "+model.rank=1",
    *SHORT,
    *EVERYTHING,
    "amp.dtype=float16",
    "train.max_steps=8",
    "train.log_every=3",
]
HEALED_LATE = [each.replace("=conv", "=range") for each in HEALED] + ["+model.when=evaluation"]
BALANCED = [*NO_NORM, "train.max_steps=3", "data.sampler=balanced", "loss.class_weights={3:20}"]
BALANCED += ["eval.batch_size=50", "eval.metrics=[f1,precision,recall,auc]", "eval.monitor=auc"]
WEIGHTED = [*NO_NORM, "train.max_steps=3", "loss.class_weights=[50,1,1,1,1,1,1,1,1,1]"]


def under(strategy):
    name, _, offload = strategy.partition("+")
    return [f"distributed.strategy={name}", f"distributed.offload={bool(offload)}"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every job of this module, run on two ranks. They are new interpreters, which hash text differently."""
    folder, jobs = tmp_path_factory.mktemp("ranks"), {}
    ampclas("train", folder / "alone-5", *RESUMED, "train.max_steps=5")
    for precision, stage, offload in (*SHARDINGS, *((precision, "ddp", "") for precision in PRECISIONS)):
        jobs[f"{precision}-{stage}{offload}"] = [*SMALL, *PRECISIONS[precision], *under(stage + offload)]
    for strategy in ("ddp", *STAGES):
        jobs |= {
            f"{name}-{strategy}": [*keys, "train.max_steps=4", *under(strategy)]
            for name, keys in RECIPES.items()
        }
        jobs |= {
            f"overflow{n}-{strategy}": [*OVERFLOW, *under(strategy), f"train.max_steps={n}"] for n in (2, 3)
        }
        jobs[f"healed-{strategy}"] = [*HEALED, "train.batch_size=4", *under(strategy)]
        for batches in (1, 2):
            one_step = [*SMALL, "train.max_steps=1", "optimizer=momentum", f"train.accumulate={batches}"]
            jobs[f"step{batches}-{strategy}"] = [*one_step, *under(strategy)]
        jobs[f"compiled-{strategy}"] = [
            *COMPILED,
            "train.batch_size=240",
            "train.compile=true",
            *under(strategy),
        ]
        for level in ("O1", "O2"):
            jobs[f"{level}-norms-{strategy}"] = [
                *SMALL,
                "train.max_steps=2",
                f"amp.level={level}",
                *under(strategy),
            ]
    jobs["balanced"] = [*BALANCED, "train.batch_size=8"]
    jobs["healed-in-evaluation"] = [*HEALED_LATE, *under("stage3")]
    jobs["healed-low"] = [*HEALED, "amp.master_grad=false"]
    jobs["start"] = [*SMALL, "train.max_steps=1", "optimizer.lr=0"]
    jobs["exact-step"] = [*jobs["step1-ddp"], "amp.master_grad=true"]
    jobs["no-norm"] = [*NO_NORM, "train.batch_size=359", *under("stage3")]
    jobs["straight"] = [*RESUMED, "train.max_steps=9"]
    for steps, strategy, source in (
        (3, "stage3", None),
        (6, "ddp", "leg3"),
        (9, "stage1", "leg6"),
        (7, "stage2", "alone-5"),
    ):
        resume = [f"resume='{folder / source}'"] if source else []
        jobs[f"leg{steps}"] = [*RESUMED, f"train.max_steps={steps}", *under(strategy), *resume]
    for strategy in ("ddp", "stage3"):
        jobs[f"own-{strategy}"] = [*OWN, *under(strategy)]
    jobs["weighted"] = [*WEIGHTED, "train.batch_size=8", "train.accumulate=2"]
    jobs["own-half"] = [*OWN, *under("stage1"), "train.max_steps=2"]
    jobs["own-resumed"] = [*OWN, f"resume='{folder / 'own-half'}'"]
    jobs["own-random"] = [*OWN, "optimizer._target_=tests.own_parts.Langevin", "amp.master_grad=false"]
    jobs["own-stopped"] = [*OWN, "callbacks=[{_target_:tests.own_parts.Recorder,stop_at:2}]"]
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        configs = {name: OmegaConf.to_container(compose("train", keys)) for name, keys in jobs.items()}
    (folder / "jobs.pickle").write_bytes(pickle.dumps(configs))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "-m", "tests.distributed.ranks", folder], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-1500:] + done.stderr[:6000]
    return lambda name: Output(folder / name)


def of_rank(run, rank):
    return json.loads(run.folder.with_name(f"{run.folder.name}.rank{rank}.json").read_text())


def assert_same_run(run, reference):
    torch.testing.assert_close(run.tensors(), reference.tensors(), rtol=0, atol=1e-6)
    torch.testing.assert_close(run.tensors(LAST), reference.tensors(LAST), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("precision", "stage", "offload"), SHARDINGS)
def test_every_stage_gives_ddps_weights(runs, precision, offload, stage):
    run = runs(f"{precision}-{stage}{offload}")
    assert (run.summary["steps"], run.summary["skipped_steps"], run.summary["ranks"]) == (10, 0, 2)
    assert_same_run(run, runs(f"{precision}-ddp"))
    assert not torch.equal(run.tensors()["conv1.weight"], runs("start").tensors()["conv1.weight"])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("stage", STAGES)
def test_whole_recipes_and_their_policies_hold_under_every_stage(runs, recipe, stage):
    run, reference = runs(f"{recipe}-{stage}"), runs(f"{recipe}-ddp")
    assert_same_run(run, reference)
    assert run.json("op_stats.json") == reference.json("op_stats.json")


def test_the_policy_holds_as_in_one_process(runs, tmp_path):
    alone = ampclas("train", tmp_path, *RECIPES["cnn"], "train.max_steps=1").json("op_stats.json")
    spread = runs("cnn-stage3").json("op_stats.json")
    del alone["momentum"], spread["momentum"]  # Here it steps the fp32 shards.
    assert spread == alone


@pytest.mark.parametrize("strategy", ["ddp", *STAGES])
def test_a_16_bit_reduce_costs_one_rounding_of_the_gradient(runs, strategy):
    exact, rounded = (runs(name).tensors(LAST) for name in ("exact-step", f"step1-{strategy}"))
    for key in (key for key in exact if key.endswith("momentum_buffer")):
        torch.testing.assert_close(rounded[key], exact[key], rtol=2**-8, atol=1e-6)
    assert not torch.equal(*(run["optimizer/head.weight/momentum_buffer"] for run in (exact, rounded)))


@pytest.mark.parametrize("strategy", ["ddp", "stage1", "stage2"])
def test_accumulating_adds_no_communication(runs, strategy):
    one, two = (of_rank(runs(f"step{batches}-{strategy}"), 0)["collectives"] for batches in (1, 2))
    assert one == two > 0


@pytest.mark.parametrize("stage", STAGES)
def test_norm_layers_add_no_messages_at_o2(runs, stage):
    low, wide = (of_rank(runs(f"{level}-norms-{stage}"), 0)["collectives"] for level in ("O2", "O1"))
    assert low == wide


@pytest.fixture(scope="module")
def uncompiled(tmp_path_factory):
    return ampclas("train", tmp_path_factory.mktemp("uncompiled"), *COMPILED, "train.batch_size=480")


@pytest.mark.parametrize("strategy", ["ddp", *STAGES])
def test_compiled_ranks_take_one_processs_steps_with_static_graphs(runs, uncompiled, strategy):
    spread = runs(f"compiled-{strategy}")
    torch.testing.assert_close(spread.tensors(), uncompiled.tensors(), rtol=0, atol=4 * EPS32)
    # Stages 2 and 3 compile each block, and the first one's input needs no gradient.
    assert [of_rank(spread, rank)["graphs"] for rank in (0, 1)] == [2 if strategy in STAGES[1:] else 1] * 2


def test_two_ranks_equal_one_process_with_twice_the_batch(runs, tmp_path):
    alone, spread = ampclas("train", tmp_path, *NO_NORM, "train.batch_size=718"), runs("no-norm")
    torch.testing.assert_close(spread.tensors(), alone.tensors(), rtol=0, atol=EPS32)
    assert spread.summary["val"] == pytest.approx(alone.summary["val"], rel=16 * EPS32)


@pytest.mark.parametrize("strategy", ["ddp", *STAGES])
def test_overflow_on_one_rank_skips_the_step_on_both(runs, strategy):
    run = runs(f"overflow3-{strategy}")
    assert [of_rank(run, rank)["skipped_steps"] for rank in (0, 1)] == [1, 1]
    assert run.metrics("train")[-1]["loss_scale"] == 512
    assert_identical(run.tensors(LAST), runs(f"overflow2-{strategy}").tensors(LAST))


@pytest.mark.parametrize("name", ["bfloat16-stage3", "cnn-stage2", "float16-ddp"])
def test_one_process_repeats_the_logged_score(runs, tmp_path, name):
    assert ampclas("eval", tmp_path, f"checkpoint={runs(name)}").summary["val"] == runs(name).summary["val"]


def test_a_checkpoint_resumes_under_any_strategy_and_rank_count(runs, tmp_path):
    assert_same_run(runs("leg9"), runs("straight"))
    assert runs("leg7").tensors(LAST)["optimizer/head.weight/step"] == 7
    alone = ampclas("train", tmp_path, *RESUMED, "train.max_steps=4", f"resume={runs('leg3')}")
    assert alone.tensors(LAST)["optimizer/head.weight/step"] == alone.tensors(LAST)["ema/updates"] == 4


@pytest.mark.parametrize("name", ["own-stage3", "own-resumed"])
def test_a_users_loss_and_optimizer_give_ddps_result_under_sharding(runs, name):
    assert_same_run(runs(name), runs("own-ddp"))
    assert runs(name).tensors(LAST)["loss/inner.temperature"] != 1


@pytest.mark.parametrize("name", ["own-ddp", "own-random"])
def test_ranks_keep_the_same_parameters_of_model_and_loss(runs, name):
    assert (runs(name).folder / "sum0.txt").read_text() == (runs(name).folder / "sum1.txt").read_text()


def test_a_callback_runs_on_the_leader_and_stops_every_rank(runs):
    run = runs("own-stopped")
    assert [path.name for path in run.folder.glob("calls*")] == ["calls0.jsonl"]
    assert [of_rank(run, rank)["steps"] for rank in (0, 1)] == [2, 2]


def test_class_weights_give_one_processs_step(runs, tmp_path):
    alone = ampclas("train", tmp_path, *WEIGHTED, "train.batch_size=32")
    torch.testing.assert_close(runs("weighted").tensors(), alone.tensors(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("strategy", ["low", "ddp", *STAGES])
def test_overflow_on_one_rank_is_healed_on_both(runs, strategy):
    run = runs(f"healed-{strategy}")
    (heal,) = run.summary["heals"]
    assert (heal["step"], heal["retaken_steps"], heal["overrides"]) == (6, 4, ["amp.fp32_modules=[middle.0]"])
    assert of_rank(run, 1)["heals"] == [heal]
    assert run.tensors(LAST)["optimizer/stem.0.weight/step"] == run.tensors(LAST)["ema/updates"] == 8
    if strategy in STAGES:
        assert_same_run(run, runs("healed-ddp"))


def test_overflow_in_one_ranks_evaluation_is_healed(runs):
    summary = runs("healed-in-evaluation").summary
    assert [heal["overrides"] for heal in summary["heals"]] == [["amp.custom_black_list=[mul]"]]
    assert summary["last"]["raw"]["loss"] > 0


def test_two_ranks_balance_and_score_as_one_process_does(tmp_path, runs):
    run, alone = runs("balanced"), ampclas("train", tmp_path / "alone", *BALANCED, "train.batch_size=16")
    torch.testing.assert_close(run.tensors(), alone.tensors(), rtol=0, atol=1e-6)
    scored = ampclas("eval", tmp_path / "eval", f"checkpoint={run}", NO_NORM[1])
    assert scored.summary["val"] == run.summary["val"]
    assert (scored.folder / "predictions.csv").read_text() == (run.folder / "predictions.csv").read_text()
