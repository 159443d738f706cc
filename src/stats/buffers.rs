//! What the system has made of a socket's settings.

/// The sizes that it reports for the buffers that were set. It tunes the others as it goes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SocketBuffers {
    pub send: Option<u64>,
    pub recv: Option<u64>,
}
