from hypothesis import given
from hypothesis import strategies as st

from tests.support import ampclas, assert_identical
from trainer.data.loading.order import TrainingOrder

SIZES = ((16, 16), (8, 8), (16, 32))


@given(st.integers(2, 200), st.integers(1, 3), st.integers(0, 9))
def test_each_epoch_at_several_sizes_holds_every_image_once_and_resumes_anywhere(count, accumulate, start):
    order = TrainingOrder(count, 4, accumulate, False, seed=0, sizes=SIZES)
    steps = order.steps_per_epoch
    second = list(order.requests(steps, 2 * steps))
    assert sorted(index for request in second for index in request.indices) == list(range(count))
    assert sum(request.ends_step for request in second) == steps
    assert sum(len(r.indices) * r.size[0] * r.size[1] != 4 * 16 * 16 for r in second) <= 1
    rest = list(order.requests(start, 10))
    assert rest == list(order.requests(0, 10))[-len(rest) :]


def test_ranks_take_the_same_size_at_each_step_and_epochs_differ():
    orders = [TrainingOrder(440, 4, 1, True, 0, rank, 2, SIZES) for rank in range(2)]
    sizes = [[request.size for request in order.requests(0, 60)] for order in orders]
    assert sizes[0] == sizes[1]
    assert sizes[0][:30] != sizes[0][30:]
    assert sorted(sizes[0][:30]) == sorted(sizes[0][30:]) == sorted(SIZES * 10)


def test_a_model_trains_at_each_size(tmp_path, on_colours):
    overrides = [each for each in on_colours if not each.startswith("model.")]
    overrides += ["model=custom", "model._target_=tests.models.Measuring", "data.multi_scale=[12,[6,24],24]"]
    runs = [ampclas("train", tmp_path / n, *overrides, "train.epochs=1", f"data.workers={n}") for n in "01"]
    assert runs[0].tensors()["seen"].tolist() == [
        8 * (12 + 12) + 8 * (6 + 24) + 2 * (24 + 24) + 6 * (12 + 12)
    ]
    assert_identical(*(run.tensors() for run in runs))
