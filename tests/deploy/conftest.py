import subprocess

import pytest

DRIVER = """
extern "C" {{
const int capabilities[][2] = {{{capabilities}}};
int cuInit(unsigned) {{ return {error}; }}
int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}
int cuDeviceGetCount(int* count) {{
  *count = sizeof capabilities / sizeof *capabilities;
  return 0;
}}
int cuDeviceGet(int* device, int index) {{ *device = index; return 0; }}
int cuDeviceGetUuid(char* uuid, int device) {{ *uuid = device; return 0; }}
int cuDeviceGetAttribute(int* value, int which, int device) {{
  *value = capabilities[device][which - 75];
  return 0;
}}
}}
"""


@pytest.fixture
def fake_driver(tmp_path):
    """A test double for NVIDIA's driver. Returns the environment in which it is found."""

    def build(version, capabilities, error=0):
        listed = ", ".join(f"{{{major}, {minor}}}" for major, minor in capabilities)
        source = DRIVER.format(version=version, capabilities=listed, error=error)
        command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(command, input=source.encode(), check=True)
        return {"LD_LIBRARY_PATH": tmp_path}

    return build
