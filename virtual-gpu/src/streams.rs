//! The runtime's streams, events and graphs. All work is done as soon as it is queued.

use std::ffi::c_int;

use cudarc::runtime::sys::cudaError;

use crate::{
    device::NOT_SUPPORTED,
    exports::{OK, Status, Word, answer, answer_if_asked, new_handle},
    machine::{CAPTURE_MODE, Capture, DEVICE, MILLISECONDS, OUT_OF_MEMORY, fail, machine},
    settings::SETTINGS,
};

const NOT_READY: Status = cudaError::cudaErrorNotReady as _;
const CAPTURE_INVALIDATED: Status = cudaError::cudaErrorStreamCaptureInvalidated as _;

export_all!(cudaEvent [Record RecordWithFlags], (event: Word, stream: Word) {
    let mut machine = machine();
    machine.pending_events.extend(SETTINGS.busy.then_some(event));
    if let Some(capture) = machine.capture.as_mut().filter(|it| it.streams.contains(&stream)) {
        capture.events.insert(event);
    }
    OK
});

#[unsafe(no_mangle)]
extern "C" fn cudaStreamWaitEvent(stream: Word, event: Word) -> Status {
    if let Some(capture) = machine().capture.as_mut().filter(|it| it.events.contains(&event)) {
        capture.streams.insert(stream);
    }
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventQuery(event: Word) -> Status {
    if machine().pending_events.contains(&event) { NOT_READY } else { OK }
}

export_all!([cudaDevice cudaEvent] * [Synchronize], () {
    machine().pending_events.clear();
    OK
});
export!("cudaEventElapsedTime", (milliseconds: &mut f32) { answer(milliseconds, MILLISECONDS.get()) });
export!("cudaStreamGetPriority", (_stream: Word, priority: &mut c_int) { answer(priority, 0) });
export!("cudaDeviceGetStreamPriorityRange", (least: &mut c_int, greatest: &mut c_int) {
    *least = 0;
    answer(greatest, -5)
});

#[unsafe(no_mangle)]
extern "C" fn cudaLaunchHostFunc(
    _stream: Word,
    function: extern "C" fn(Word),
    data: Word,
) -> Status {
    function(data);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamAddCallback(
    stream: Word,
    function: extern "C" fn(Word, Status, Word),
    data: Word,
) -> Status {
    function(stream, OK, data);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamBeginCapture(stream: Word) -> Status {
    let (graph, streams) = (new_handle(), [stream].into());
    machine().capture = Some(Capture { graph, streams, events: [].into(), is_invalid: false });
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamEndCapture(_stream: Word, graph: &mut Word) -> Status {
    match machine().capture.take().filter(|capture| !capture.is_invalid) {
        Some(capture) => answer(graph, capture.graph),
        None => fail(CAPTURE_INVALIDATED),
    }
}

/// The graph that a stream is capturing, or 0.
fn captured(stream: Word) -> Word {
    let machine = machine();
    machine.capture.as_ref().filter(|it| it.streams.contains(&stream)).map_or(0, |it| it.graph)
}

/// In many programs this is the first call that needs a context, so it makes one.
#[unsafe(no_mangle)]
extern "C" fn cudaStreamIsCapturing(stream: Word, status: &mut c_int) -> Status {
    if !machine().make_context(DEVICE.get()) {
        return fail(OUT_OF_MEMORY);
    }
    answer(status, (captured(stream) != 0).into())
}

type Asked<'a> = Option<&'a mut Word>;

/// The results are the capture's id, its graph, and its list of last nodes, which is empty.
fn capture_info(
    stream: Word,
    status: &mut c_int,
    [id, graph]: [Asked; 2],
    nodes: [Asked; 3],
) -> Status {
    answer_if_asked(id, captured(stream));
    answer_if_asked(graph, captured(stream));
    nodes.into_iter().flatten().for_each(|result| *result = 0);
    cudaStreamIsCapturing(stream, status)
}

export!(
    "cudaStreamGetCaptureInfo",
    (stream: Word, status: &mut c_int, id: Asked, graph: Asked, nodes: Asked, edges: Asked, count: Asked) {
        capture_info(stream, status, [id, graph], [nodes, edges, count])
    }
);
export!(
    "cudaStreamGetCaptureInfo_v2",
    (stream: Word, status: &mut c_int, id: Asked, graph: Asked, nodes: Asked, count: Asked) {
        capture_info(stream, status, [id, graph], [nodes, None, count])
    }
);

// One node, since torch warns of an empty graph.
export!("cudaGraphGetNodes", (_graph: Word, nodes: Asked, count: &mut usize) {
    answer_if_asked(nodes, new_handle());
    answer(count, 1)
});
export_all!([cuda cu] * [ThreadExchangeStreamCaptureMode], (mode: &mut c_int) {
    answer(mode, CAPTURE_MODE.replace(*mode))
});

makes_handle!(cuda [
    StreamCreate StreamCreateWithFlags StreamCreateWithPriority EventCreate EventCreateWithFlags
    GraphInstantiate GraphInstantiateWithFlags UserObjectCreate
]);
no_result!(cuda [
    StreamDestroy StreamQuery StreamSynchronize EventDestroy GraphDestroy GraphExecDestroy
    GraphLaunch GraphRetainUserObject UserObjectRelease
]);
not_modelled!(fail(NOT_SUPPORTED), cuda [
    GraphAddNode GraphConditionalHandleCreate GraphDebugDotPrint GraphNodeGetDependencies
    StreamBeginCaptureToGraph StreamUpdateCaptureDependencies
]);
