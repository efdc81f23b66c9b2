"""Which GPU JAX gets, whether it starts before `kps.init()` or after."""

from harness.tasks import script


def test_jax_that_is_imported_later_sees_only_its_own_gpu(site):
    assert "VISIBLE 1" in site.start(script("pin_jax", "unimported")).succeeds()


def test_jax_that_has_listed_its_devices_is_pinned_unless_it_has_arrays(site):
    output = site.start(script("pin_jax", "started")).succeeds()
    assert "JAX has arrays on GPU 0" in output and "DEVICE 1" in output
