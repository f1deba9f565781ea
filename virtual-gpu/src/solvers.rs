//! cuSOLVER, cuFFT and cuSPARSE. Their `info` results lie on the device, where they read as zero,
//! which means success.

use std::ffi::c_int;

use cudarc::cusparse::sys::cusparseStatus_t;

use crate::{
    exports::{Status, Word, answer, new_handle},
    remarks,
};

const SOLVER_WORKSPACES: &str = "the workspaces of cuSOLVER";
const SPARSE_WORKSPACES: &str = "the workspaces of cuSPARSE";
const SPARSE_NOT_SUPPORTED: Status = cusparseStatus_t::CUSPARSE_STATUS_NOT_SUPPORTED as _;

/// Functions that give a workspace's size in elements, after one argument for each `_`.
macro_rules! sizes_workspace {
    ($prefixes:tt * $names:tt after $($skipped:tt)*) => {
        export_all!($prefixes * $names, ($($skipped: Word,)* elements: &mut c_int) {
            remarks::left_out(SOLVER_WORKSPACES);
            answer(elements, 1)
        });
    };
}

/// Those that give two sizes in bytes, for the device and for the host.
macro_rules! sizes_workspaces {
    ($names:tt after $($skipped:tt)*) => {
        export_all!(cusolverDnX $names, ($($skipped: Word,)* device: &mut usize, host: &mut usize) {
            remarks::left_out(SOLVER_WORKSPACES);
            *host = 1;
            answer(device, 1)
        });
    };
}

sizes_workspace!([cusolverDnS cusolverDnD cusolverDnC cusolverDnZ] * [gesvd_bufferSize] after _ _ _);
sizes_workspace!([cusolverDnS cusolverDnD cusolverDnC cusolverDnZ] * [sytrf_bufferSize] after _ _ _ _);
sizes_workspace!([cusolverDnS cusolverDnD cusolverDnC cusolverDnZ] * [geqrf_bufferSize getrf_bufferSize potrf_bufferSize] after _ _ _ _ _);
sizes_workspace!([cusolverDnS cusolverDnD cusolverDnC cusolverDnZ] * [gesvdjBatched_bufferSize] after _ _ _ _ _ _ _ _ _ _ _);
sizes_workspace!([cusolverDnS cusolverDnD cusolverDnC cusolverDnZ] * [gesvdj_bufferSize] after _ _ _ _ _ _ _ _ _ _ _ _);
sizes_workspace!([cusolverDnS cusolverDnD cusolverDnC cusolverDnZ] * [gesvdaStridedBatched_bufferSize] after _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _);
sizes_workspace!([cusolverDnS cusolverDnD] * [orgqr_bufferSize syevd_bufferSize syevj_bufferSize syevjBatched_bufferSize] after _ _ _ _ _ _ _);
sizes_workspace!([cusolverDnC cusolverDnZ] * [ungqr_bufferSize heevd_bufferSize heevj_bufferSize heevjBatched_bufferSize] after _ _ _ _ _ _ _);
sizes_workspace!([cusolverDn] * [Sormqr_bufferSize Dormqr_bufferSize Cunmqr_bufferSize Zunmqr_bufferSize] after _ _ _ _ _ _ _ _ _ _ _);
sizes_workspaces!([potrf_bufferSize] after _ _ _ _ _ _ _ _);
sizes_workspaces!([geqrf_bufferSize] after _ _ _ _ _ _ _ _ _ _);
sizes_workspaces!([syevd_bufferSize syevBatched_bufferSize sytrs_bufferSize] after _ _ _ _ _ _ _ _ _ _ _);
sizes_workspaces!([geev_bufferSize] after _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _ _);

makes_handle!(cusolverDnCreate [GesvdjInfo SyevjInfo Params]);
makes_handle!([cusolverDn cusparse] * [Create]);
no_result!([cusolverDnS cusolverDnD cusolverDnC cusolverDnZ] * [
    geqrf gesvd gesvdaStridedBatched gesvdj gesvdjBatched getrf getrs potrf potrfBatched potrs
    potrsBatched sytrf
]);
no_result!([cusolverDnS cusolverDnD] * [orgqr ormqr syevd syevj syevjBatched]);
no_result!([cusolverDnC cusolverDnZ] * [ungqr unmqr heevd heevj heevjBatched]);
no_result!(cusolverDnX [
    geev geqrf potrf potrs syevBatched syevd sytrs gesvdjSetMaxSweeps gesvdjSetSortEig
    gesvdjSetTolerance syevjSetSortEig
]);
no_result!(cusolverDn [Destroy DestroyGesvdjInfo DestroySyevjInfo DestroyParams SetStream]);

export!("cufftCreate", (plan: &mut c_int) { answer(plan, new_handle() as c_int) });
export!(
    "cufftXtMakePlanMany",
    (_: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: Word, _: Word, workspace: &mut usize) {
        remarks::left_out("the workspaces of cuFFT");
        answer(workspace, 0)
    }
);
no_result!(cufft [Destroy SetAutoAllocation SetStream SetWorkArea XtExec]);

macro_rules! sizes_sparse_workspace {
    ($names:tt after $($skipped:tt)*) => {
        export_all!(cusparse $names, ($($skipped: Word,)* bytes: &mut usize) {
            remarks::left_out(SPARSE_WORKSPACES);
            answer(bytes, 0)
        });
    };
}

sizes_sparse_workspace!([Xcoosort_bufferSizeExt Xcsrsort_bufferSizeExt] after _ _ _ _ _ _);
sizes_sparse_workspace!([SpMV_bufferSize] after _ _ _ _ _ _ _ _ _);
sizes_sparse_workspace!([SpMM_bufferSize SDDMM_bufferSize] after _ _ _ _ _ _ _ _ _ _);

makes_handle!(cusparseCreate [Coo Csr DnMat DnVec MatDescr]);
no_result!(cusparse [
    Destroy DestroyDnMat DestroyDnVec DestroyMatDescr DestroySpMat SetStream SetPointerMode
    SetMatDiagType SetMatFillMode SetMatIndexBase SetMatType SpMatSetAttribute CooSetStridedBatch
    CsrSetPointers CsrSetStridedBatch DnMatSetStridedBatch CreateIdentityPermutation
    SpMM SpMV SDDMM SDDMM_preprocess Xcoo2csr Xcsr2coo XcoosortByRow Xcsrsort
]);
// The size of a sparse sum or product depends on values.
not_modelled!(SPARSE_NOT_SUPPORTED, [cusparseS cusparseD cusparseC cusparseZ] * [
    bsrmm bsrmv bsrsm2_analysis bsrsm2_bufferSize bsrsm2_solve bsrsv2_analysis bsrsv2_bufferSize
    bsrsv2_solve csrgeam2 csrgeam2_bufferSizeExt
]);
not_modelled!(SPARSE_NOT_SUPPORTED, [cusparseSpSM cusparseSpSV] * [_analysis _bufferSize _createDescr _destroyDescr _solve]);
not_modelled!(SPARSE_NOT_SUPPORTED, cusparse [
    SpGEMM_compute SpGEMM_copy SpGEMM_createDescr SpGEMM_destroyDescr SpGEMM_workEstimation
    SpMatGetSize Xbsrsm2_zeroPivot Xbsrsv2_zeroPivot Xcsrgeam2Nnz CreateBsrsm2Info CreateBsrsv2Info
    DestroyBsrsm2Info DestroyBsrsv2Info
]);
not_modelled!(SPARSE_NOT_SUPPORTED, cusparseLt [
    Init DenseDescriptorInit StructuredDescriptorInit MatDescriptorDestroy Matmul
    MatmulAlgGetAttribute MatmulAlgSelectionInit MatmulAlgSetAttribute MatmulDescSetAttribute
    MatmulDescriptorInit MatmulGetWorkspace MatmulPlanDestroy MatmulPlanInit MatmulSearch
    SpMMACompress2 SpMMACompressedSize2
]);
