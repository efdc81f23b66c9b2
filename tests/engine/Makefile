# The engine's own tests: make -f tests/engine/Makefile SANITIZE=thread [run | simulated-gpu | gpu]
SANITIZE ?= address,undefined
CSRC := kps/engine/csrc
comma := ,
OUT := build/engine-$(or $(subst $(comma),-,$(SANITIZE)),plain)
objects = $(patsubst %.cc,$(OUT)/%.o,$(wildcard $(1)))
ENGINE := $(call objects,$(CSRC)/*.cc $(CSRC)/*/*.cc)
FLAGS := -std=c++17 -pthread -ffp-contract=off -Wall -Wextra -I$(CSRC)
FLAGS += $(if $(SANITIZE),-Og -g1 -Werror -fsanitize=$(SANITIZE) -fno-sanitize-recover=all,-O3)
# Older sanitizer runtimes cannot start under the address randomisation of newer kernels.
RUN := TSAN_OPTIONS=halt_on_error=1 setarch -R

# Those of NVIDIA's wheels, in .venv or beside the Python on the path, or else the system's.
SITES = $(wildcard .venv/lib/*/site-packages) \
	$(shell python3 -c 'import site; print(*site.getsitepackages())' 2>/dev/null)
in_wheels = $(wildcard $(addsuffix /nvidia/*/lib/$(1),$(SITES)))
in_system = $(shell PATH=$$PATH:/sbin ldconfig -p | grep -o '/.*/$(1)$$')
CUDA_LIBRARY ?= $(firstword $(call in_wheels,libcudart.so.1[23]) $(call in_system,libcudart.so.1[23]) libcudart.so.12)
NCCL_LIBRARY ?= $(firstword $(call in_wheels,libnccl.so.2) libnccl.so.2)

run: $(OUT)/tests-main
	$(RUN) $<

simulated-gpu: $(OUT)/gpu-pipeline_test $(OUT)/double.so
	$(RUN) $< $(OUT)/double.so $(OUT)/double.so

gpu: $(OUT)/gpu-pipeline_test $(OUT)/gpu-bandwidth
	for program in $^; do $$program $(CUDA_LIBRARY) $(NCCL_LIBRARY) || exit; done

$(OUT)/tests-main: $(ENGINE) $(call objects,tests/engine/*.cc)
	$(CXX) $(FLAGS) $^ -ldl -o $@

$(OUT)/gpu-%: $(OUT)/tests/gpu/%.o $(ENGINE)
	$(CXX) $(FLAGS) $^ -ldl -o $@

$(OUT)/double.so: tests/gpu/double.cc tests/gpu/double.h $(CSRC)/gpu/nvidia.h
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -fPIC -shared $< -o $@

$(OUT)/standard.h.gch: tests/engine/standard.h
	@mkdir -p $(@D)
	cp $< $(@D)
	$(CXX) $(FLAGS) -x c++-header $< -o $@

$(OUT)/%.o: %.cc $(OUT)/standard.h.gch
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -include $(OUT)/standard.h -MMD -MP -c $< -o $@

-include $(shell find $(OUT) -name '*.d' 2>/dev/null)
.PHONY: run simulated-gpu gpu
.SECONDARY:
