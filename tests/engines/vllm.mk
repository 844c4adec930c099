# vLLM's AVX2 kernels without oneDNN, which its own build would fetch and which needs a newer compiler.
# Runs in csrc/cpu of its source release.
TORCH := $(PACKAGES)/torch
HEADERS := . .. $(TORCH)/include $(TORCH)/include/torch/csrc/api/include \
	$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
HOT := cpu_attn.o activation.o layernorm.o pos_encoding.o sampling_kernels.o
COLD := bindings.o cpu_fused_moe.o cpu_isa.o dynamic_4bit_int_moe_cpu.o fla.o mamba_cpu.o mla_decode.o \
	spec_decode_utils.o utils.o
FLAGS := -std=c++20 -w -fPIC -fopenmp -mavx2 -mf16c $(addprefix -I,$(HEADERS)) \
	-DNDEBUG -DPy_LIMITED_API=3 -DTORCH_EXTENSION_NAME=_C -DVLLM_CPU_EXTENSION
vpath %.cpp sgl-kernels

$(PACKAGES)/vllm/_C_AVX2.abi3.so: $(HOT) $(COLD)
	g++ -shared -fopenmp $^ -L$(TORCH)/lib -lc10 -ltorch -ltorch_cpu -lnuma -o $@

%.o: %.cpp | torch_all.h.gch
	g++ $(FLAGS) $(if $(filter $@,$(HOT)),-O2,-O1) -include torch_all.h -c $< -o $@

torch_all.h.gch:
	$(PYTHON) generate_cpu_attn_dispatch.py
	echo '#include <torch/all.h>' > torch_all.h
	g++ $(FLAGS) -O2 -x c++-header torch_all.h -o $@

# The block under this heading registers the operations that need oneDNN.
bindings.cpp: torch_bindings.cpp
	sed '/\/\/ Quantization$$/{n;s/^#if defined(__AVX512F__) || defined(__AVX2__) ||/#if 0 ||/}' $< > $@
