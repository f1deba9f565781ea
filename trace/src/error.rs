//! Why a file cannot be read. Each message is one line: the cause, then the next step.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the file is empty; record a trace with `whyoom run train.py`")]
    Empty,
    #[error(
        "this is not a whyoom trace, a PyTorch memory snapshot or a profiler trace; \
         record one with `whyoom run train.py`"
    )]
    Foreign,
    #[error(
        "this trace has format version {0}, newer than this whyoom reads; upgrade whyoom to open it"
    )]
    Newer(u16),
    #[error("the file is damaged ({0}); ask for another copy, or record it again")]
    Damaged(&'static str),
    #[error("the file is past the limit of {limit} for {what}; record a shorter run")]
    TooLarge { what: &'static str, limit: String },
    #[error(
        "this pickle holds the opcode {0}, which can run code, so it is refused; \
         save a snapshot with torch.cuda.memory._dump_snapshot()"
    )]
    UnsafePickle(&'static str),
    #[error(
        "this is a model checkpoint, which holds weights and no memory history; \
         record the program with `whyoom run train.py`"
    )]
    Checkpoint,
    #[error(
        "this profiler trace has no memory events; profile again with \
         torch.profiler.profile(profile_memory=True)"
    )]
    NoMemoryEvents,
    #[error("this is an out-of-memory message, not a trace; pass it to `whyoom explain`")]
    Message,
    #[error("no out-of-memory error is in this text; paste the whole last line of the traceback")]
    NoMessage,
    #[error("{0} does not fit in {1}; allow a larger size")]
    NoRoom(&'static str, crate::Bytes),
}

impl From<postcard::Error> for Error {
    fn from(_: postcard::Error) -> Self {
        Error::Damaged("a record does not parse")
    }
}
