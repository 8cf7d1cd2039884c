import sys

import numpy as np
import pygame
import pytest

from glueq.analysis.window import Window
from glueq.common.errors import BadInputError

PICTURE = np.random.default_rng(0).integers(0, 256, (210, 160, 3), dtype=np.uint8)


@pytest.fixture
def window(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with Window("Pong") as window:
        assert window.show(PICTURE)
        yield window


def press(kind, key):
    pygame.event.post(pygame.event.Event(kind, key=key))


def test_a_small_picture_is_shown_enlarged(window):
    shown = pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1)
    np.testing.assert_array_equal(shown, PICTURE.repeat(2, axis=0).repeat(2, axis=1))
    assert pygame.display.get_caption()[0] == "Pong"


def test_a_closed_window_stays_closed(window):
    pygame.event.post(pygame.event.Event(pygame.QUIT))
    assert not window.show(PICTURE)
    assert not window.show(PICTURE)
    assert window.keys_held() == set()


def test_the_window_outlives_an_environment_that_quits_pygame(window):
    pygame.quit()
    assert window.show(PICTURE)
    assert pygame.display.get_surface().get_size() == (320, 420)


def test_keys_are_held_until_released_and_a_tap_counts_once(window):
    press(pygame.KEYDOWN, pygame.K_UP)
    press(pygame.KEYDOWN, pygame.K_SPACE)
    press(pygame.KEYUP, pygame.K_SPACE)
    window.show(PICTURE)
    assert window.keys_held() == {"up", "space"}
    assert window.keys_held() == {"up"}
    press(pygame.KEYUP, pygame.K_UP)
    assert window.keys_held() == set()


def test_without_the_extra_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(BadInputError, match=r'pip install "\.\[window\]"'):
        Window("Pong")
