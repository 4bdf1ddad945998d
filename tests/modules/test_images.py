"""Which entries are images, how frames are stacked and shifted, and what trains the encoder."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.nn import functional as F

import modularl_td3 as td3
from modularl_td3.modules.entries import Entry
from modularl_td3.modules.images import ImageEncoder, is_image
from modularl_td3.modules.shifts import RandomShift

ACTION = {"action_shape": (1,), "action_low": (-1,), "action_high": (1,), "hidden_sizes": (8,)}
CAMERA, PLACE = Entry("camera", (16, 20, 3), "uint8"), Entry("place", (2,))


def architecture(*entries, **options):
    return td3.Architecture(observations=entries, encoder_channels=4, **ACTION, **options)


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        *((shape, "uint8", True) for shape in [(16, 16), (16, 16, 1), (3, 16, 64), (4, 16, 16, 3)]),
        *((shape, "uint8", False) for shape in [(256,), (15, 64), (7, 7, 3), (3, 64, 15)]),
        ((64, 64, 3), "float32", False),
    ],
)
def test_an_image_is_uint8_and_at_least_16_pixels_each_way(shape, dtype, expected):
    assert is_image(Entry("x", shape, dtype)) == expected


@pytest.mark.parametrize("channels_first", [False, True])
def test_the_encoder_convolves_frames_and_colours_as_channels(channels_first):
    pixels = noise(5, 2, 3, 24, 30)  # [row, frame, colour, height, width]
    given = pixels if channels_first else pixels.movedim(2, -1)
    image, stack = (Entry("x", tuple(given.shape[start:]), "uint8") for start in (2, 1))
    encoder = ImageEncoder(image, stack, channels=4, size=6)

    hidden = pixels.flatten(1, 2) / 255 - 0.5
    for layer in encoder.convolutions:
        hidden = F.conv2d(hidden, layer.weight, layer.bias, stride=2).relu()
    assert hidden.shape == (5, 4, 5, 6)
    expected = F.layer_norm(encoder.linear(hidden.movedim(1, -1).flatten(1)), [6]).tanh()
    torch.testing.assert_close(encoder(given), expected)
    torch.testing.assert_close(encoder(given[0]), expected[0])


def test_a_stack_has_the_episodes_last_frames_and_is_black_before_them():
    window = td3.HistoryWindow(architecture(CAMERA, PLACE, frame_stack=3))
    shown = []
    for value, is_init in [(1, True), (2, False), (3, False), (4, False), (5, True)]:
        step = window(TensorDict(camera=CAMERA.zeros() + value, is_init=[is_init]))
        shown.append(step["camera_frames"][:, 0, 0, 0].tolist())
        window, state = td3.HistoryWindow(window.architecture), window.state_dict()
        window.load_state_dict(state)
    assert shown == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 5]]
    step["next", "camera"] = CAMERA.zeros() + 6
    assert window.add_next(step)["next", "camera_frames"][:, 0, 0, 0].tolist() == [0, 5, 6]
    with pytest.raises(td3.InputError, match=r"'camera' is torch\.float32, but an image"):
        window(TensorDict(camera=CAMERA.zeros() / 255, is_init=[True]))


def test_a_history_stacks_images_and_keeps_them_out_of_its_window():
    sides = architecture(CAMERA, PLACE, history=4, actor_keys=["camera"])
    assert sides.kept == (
        Entry("critic_history", (4, 3)),
        Entry("camera_frames", (4, 16, 20, 3), "uint8"),
    )
    step = TensorDict(
        camera=CAMERA.zeros(5), place=PLACE.zeros(5), is_init=[True] * 5, batch_size=[5]
    )
    step = td3.make_critic(sides)(td3.make_actor(sides)(td3.HistoryWindow(sides)(step)))
    assert step["state_action_value"].shape == (5, 1)


@pytest.mark.parametrize("shape", [(16, 20, 3), (3, 16, 20), (16, 20)])
def test_a_shift_is_a_crop_of_the_image_with_its_edges_repeated(shape):
    shift = RandomShift(architecture(Entry("camera", shape, "uint8"), frame_stack=2), 2)
    stack = noise(2, *shape)
    axes = (2, 3) if shape[0] == 3 else (1, 2)
    padded = np.pad(stack, [(2, 2) if dim in axes else (0, 0) for dim in range(stack.ndim)], "edge")
    crops = {
        padded.take(range(y, y + 16), axes[0]).take(range(x, x + 20), axes[1]).tobytes()
        for y in range(5)
        for x in range(5)
    }
    state = {"camera_frames": stack.expand(400, *stack.shape)}
    shifted = shift(TensorDict(state | {"next": state}, [400]))
    for side in shifted, shifted["next"]:
        assert {row.numpy().tobytes() for row in side["camera_frames"]} == crops
    assert not torch.equal(shifted["camera_frames"], shifted["next", "camera_frames"])


def test_the_shared_encoder_learns_from_the_critics_alone_and_runs_once_an_input():
    sizes = architecture(CAMERA, PLACE)
    actor, critics = td3.make_actor(sizes), [td3.make_critic(sizes) for _ in range(2)]
    assert td3.share_encoders(actor, *critics)
    (encoder,) = {
        layer
        for net in (actor, *critics)
        for layer in net.modules()
        if isinstance(layer, ImageEncoder)
    }
    loss = td3.TD3Loss(actor, critics, bounds=(-1, 1), shared_learns_from="critics")
    td3.SoftUpdate(loss)
    calls = []
    encoder.linear.register_forward_hook(lambda *_: calls.append(None))
    state, ones = {"camera": noise(6, *CAMERA.shape), "place": PLACE.zeros(6)}, torch.ones(6, 1)
    after = state | {"reward": ones, "terminated": ones == 0}
    losses = loss(TensorDict(state | {"action": ones, "next": after}, [6]))
    assert len(calls) == 2
    losses["loss_actor"].backward()
    assert all(weight.grad is None for weight in encoder.parameters())
    losses["loss_qvalue"].backward()
    assert all(weight.grad.any() for weight in encoder.parameters())


def test_an_image_that_only_the_actor_sees_is_not_shared():
    sizes = architecture(CAMERA, PLACE, critic_keys=["place"])
    assert not td3.share_encoders(td3.make_actor(sizes), td3.make_critic(sizes))


def test_an_image_of_floats_is_named_and_not_read_as_black():
    actor = td3.make_actor(architecture(CAMERA))
    with pytest.raises(td3.InputError, match=r"'camera' is torch\.float32, but .* must be uint8"):
        actor(TensorDict(camera=noise(*CAMERA.shape) / 255))


def test_an_image_beside_its_stack_stays_the_stacks_newest_frame():
    frames = noise(20, 3, *CAMERA.shape)
    batch = TensorDict(camera=frames[:, -1], camera_frames=frames, batch_size=[20])
    shifted = RandomShift(architecture(CAMERA, frame_stack=3), most=2)(batch)
    assert not torch.equal(shifted["camera_frames"], frames)
    assert torch.equal(shifted["camera"], shifted["camera_frames"][:, -1])


def test_two_images_cannot_share_the_name_of_their_stack():
    images = (Entry(key, (16, 16), "uint8") for key in [("wrist", "rgb"), "wrist_rgb"])
    with pytest.raises(td3.InputError, match="both be stacked under 'wrist_rgb_frames'"):
        architecture(*images, frame_stack=2)
