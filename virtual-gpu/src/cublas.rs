//! cuBLAS and cuBLASLt. Their workspaces come from PyTorch's allocator, and so are real.

use std::ffi::c_int;

use cudarc::cublas::sys::cublasStatus_t;

use crate::{
    exports::{OK, Status, Word, answer, new_handle},
    machine::{DEVICE, machine},
    settings::SETTINGS,
};

const ALLOC_FAILED: Status = cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as _;
const NOT_SUPPORTED: Status = cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as _;

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: &mut Word) -> Status {
    match machine().take(DEVICE.get(), SETTINGS.cublas) {
        true => answer(handle, new_handle()),
        false => ALLOC_FAILED,
    }
}

export_all!(cublasGet [MathMode PointerMode_v2], (_handle: Word, mode: &mut c_int) { answer(mode, 0) });

// One `cublasLtMatmulHeuristicResult_t`, which needs no workspace.
export!(
    "cublasLtMatmulAlgoGetHeuristic",
    (_: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: c_int, best: &mut [u8; 96], count: &mut c_int) {
        *best = [0; 96];
        answer(count, 1)
    }
);

// These check their arguments on the host.
export_all!(
    [cublasS cublasD cublasC cublasZ] * [geqrfBatched],
    (_: Word, _: Word, _: Word, _: Word, _: Word, _: Word, info: &mut c_int) { answer(info, OK) }
);
export_all!(
    [cublasS cublasD cublasC cublasZ] * [getrsBatched gelsBatched],
    (_: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: Word, info: &mut c_int) { answer(info, OK) }
);

makes_handle!(cublasLt [Create MatmulDescCreate MatmulPreferenceCreate MatrixLayoutCreate]);
no_result!([cublasS cublasD cublasC cublasZ] * [
    gemm_v2 gemmBatched gemmStridedBatched gemv_v2 getrfBatched trsm_v2 trsmBatched
]);
no_result!(cublas [
    Sdot_v2 Ddot_v2 Cdotc_v2 Cdotu_v2 Zdotc_v2 Zdotu_v2 DotEx SgemmEx GemmEx GemmStridedBatchedEx
    Destroy_v2 SetMathMode SetPointerMode_v2 SetSmCountTarget SetStream_v2 SetWorkspace_v2
]);
no_result!(cublasLt [
    Matmul Destroy MatmulDescDestroy MatmulDescSetAttribute MatmulPreferenceDestroy
    MatmulPreferenceSetAttribute MatrixLayoutDestroy MatrixLayoutSetAttribute
]);
not_modelled!(NOT_SUPPORTED, cublasLtMatmulAlgo [Check ConfigGetAttribute ConfigSetAttribute Init]);
