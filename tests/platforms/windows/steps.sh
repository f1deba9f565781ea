# Windows's own CPython and torch, under Wine. `../run` reads this file.

python=$folder/python.sh site=$folder/python/Lib/site-packages
target=x86_64-pc-windows-msvc wheels_for=windows mingw=x86_64-w64-mingw32

set_up() {
  debian_packages wine wine64 gcc-mingw-w64-x86-64-win32
  conda_packages "$folder/python" --platform win-64 python=3.11 vc14_runtime
  $mingw-gcc -shared "$here/windows/random.c" -o "$folder/python/bcryptprimitives.dll"
  cp "$here/windows/python.sh" "$python"
}

mock_cuda() (
  mkdir -p "$1" && cd "$1"
  imports c10 c10.dll 'report_usage == "?reportMemoryUsageToProfiler@c10@@YAXPEAX_J_K2UDevice@1@@Z"' \
    'report_failure == "?reportOutOfMemoryToProfiler@c10@@YAX_J_K1UDevice@1@@Z"'
  imports torch torch_cpu.dll "empty_generic == \"$(grep -ao -m1 '?empty_generic@detail@at@@[[:graph:]]*' "$site/torch/lib/torch_cpu.dll" | head -1)\""
  mock() { $mingw-gcc -shared -D"$1" -o "$1.dll" "$here/windows/mock_cuda.c" "${@:2}"; }
  mock cudart
  mock c10_cuda cudart.dll c10.lib
  mock torch_cuda torch.lib
)

# An import library for these functions of a DLL.
imports() {
  local name=$1 dll=$2
  shift 2
  printf '%s\n' "LIBRARY $dll" EXPORTS "$@" >"$name.def"
  $mingw-dlltool --input-def "$name.def" --output-lib "$name.lib"
}

# Microsoft's SDK cannot be installed here, so MinGW's libraries take its libraries' names. Releases
# are built on Windows, with the real ones.
stand_in_for_sdk() (
  mkdir -p "$1" && cd "$1"
  for name in advapi32 bcrypt cfgmgr32 dbghelp gdi32 kernel32 msimg32 ntdll opengl32 synchronization \
    user32 userenv winspool ws2_32 ucrt:msvcrt gcc; do
    cp "$($mingw-gcc -print-file-name="lib${name%:*}.a")" "${name#*:}.lib"
  done
  # Rust asks for a library of this name. It gets the functions that MinGW's `ucrt` lacks.
  imports legacy_stdio_definitions ucrtbase.dll ceil exp floor log log2 log10 pow
  imports exceptions vcruntime140.dll __CxxFrameHandler3 _CxxThrowException
  $mingw-gcc -c "$here/windows/startup.c" -o startup.obj
)

build() {
  local sdk=$folder/sdk
  stand_in_for_sdk "$sdk"
  local arguments=("$sdk/startup.obj" exceptions.lib gcc.lib
    /alternatename:__chkstk=___chkstk_ms '/alternatename:??_7type_info@@6B@=type_info_methods')
  export CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS="-Clinker=rust-lld -Lnative=$sdk ${arguments[*]/#/-Clink-arg=}"
  export CC_x86_64_pc_windows_msvc=$mingw-gcc
  export AR_x86_64_pc_windows_msvc=$cache/rust/lib/rustlib/x86_64-unknown-linux-gnu/bin/llvm-ar
  PYO3_BUILD_EXTENSION_MODULE=1 cargo build --quiet --locked --release --package whyoom-recorder --target $target
  pack "$CARGO_TARGET_DIR/$target/release/_native.dll"
  mock_cuda "$folder/mocks"
}

# maturin would download Microsoft's SDK. So this takes Linux's wheel, and changes its libraries.
pack() {
  python -m wheel unpack --dest "$folder/wheel" target/wheel/*.whl >/dev/null
  local unpacked=("$folder"/wheel/whyoom-*)
  cp -r recorder/python/whyoom "$unpacked"
  find "$unpacked" \( -name '*.so*' -o -name '*.pyc' \) -delete
  cp "$1" "$unpacked/whyoom/_native.pyd"
  sed -i 's/^Tag: .*/Tag: cp310-abi3-win_amd64/' "$unpacked"/*.dist-info/WHEEL
  python -m wheel pack --dest-dir "$folder/wheel" "$unpacked" >/dev/null
}
