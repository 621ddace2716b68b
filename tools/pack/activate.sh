# In bash: source activate.sh ARCHIVE [FOLDER], where ARCHIVE is a name such as vllm-0.36.0.
# FOLDER keeps the parts that lie beside this file, so they may come one at a time. It fails until all have.
activate_pack() {
  local site part parts toolkit
  site=$(realpath -m "${2:-${TMPDIR:-/tmp}/$1}")
  if [ ! -e "$site/.unpacked" ]; then
    mkdir -p "$site/.parts" || return
    for part in "$(dirname "${BASH_SOURCE[0]}")/$1".tar.xz.*; do
      [ ! -e "$part" ] || cp "$part" "$site/.parts" || return
    done
    parts=("$site/.parts/$1".tar.xz.*)
    [ "${#parts[@]}" = "${parts[0]##*of}" ] || { echo "$1 lacks parts: see $site/.parts" >&2; return 1; }
    cat "${parts[@]}" | tar -I 'xz -T0' -xC "$site" && rm -r "$site/.parts" && touch "$site/.unpacked" || return
  fi
  export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PATH=$site/bin:$PATH
  # vLLM's default sampler needs FlashInfer, and a long compilation.
  export VLLM_USE_FLASHINFER_SAMPLER=${VLLM_USE_FLASHINFER_SAMPLER:-0} FLASHINFER_NO_DOWNLOAD=1
  # The packed CuTe DSL can be imported but cannot run, so FlashInfer takes its other norms.
  export FLASHINFER_USE_CUDA_NORM=1
  # Otherwise torch 2.11 times its wide sums again in each process, and answers differ from start to start.
  export TORCHINDUCTOR_DYNAMIC_SCALE_RBLOCK=${TORCHINDUCTOR_DYNAMIC_SCALE_RBLOCK:-0}
  # SGLang's kernels are those for the machine's torch, and its Rust libraries are left out.
  export SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1 SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND=python
  # FlashInfer and DeepGEMM look for the toolkit beside the nvcc on PATH, which may be only a wrapper.
  toolkit=$(nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's|^#\$ _HERE_=\(.*\)/bin$|\1|p') || true
  [ -z "$toolkit" ] || export CUDA_HOME=${CUDA_HOME:-$toolkit}
}
activate_pack "$@"
