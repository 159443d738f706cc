//! Runs of messages, each after its length: one byte up to 254, or else `0xff` and four bytes.

const LONG: u8 = 0xff;
/// The longest length prefix.
pub const MAX_PREFIX_LEN: usize = 5;

/// The bytes that a payload of `len` takes in a run, which is also the credit that it costs.
#[inline]
pub fn encoded_len(len: usize) -> usize {
    len + if len < LONG as usize { 1 } else { MAX_PREFIX_LEN }
}

/// Writes the prefix for a payload of `len` at the start of `out`, and returns what follows it.
#[inline]
pub fn put_prefix(out: &mut [u8], len: usize) -> &mut [u8] {
    if len < LONG as usize {
        out[0] = len as u8;
        &mut out[1..]
    } else {
        out[0] = LONG;
        out[1..MAX_PREFIX_LEN].copy_from_slice(&(len as u32).to_le_bytes());
        &mut out[MAX_PREFIX_LEN..]
    }
}

/// The first payload of `run` and the rest, unless `run` ends before that payload does.
#[inline]
pub fn split_first(run: &[u8]) -> Option<(&[u8], &[u8])> {
    match run.split_first()? {
        (&LONG, rest) => {
            let (len, rest) = rest.split_first_chunk()?;
            let len = u32::from_le_bytes(*len) as usize;
            // One encoding per length, or the two sides would disagree on what a message costs.
            if len < LONG as usize { None } else { rest.split_at_checked(len) }
        }
        (&len, rest) => rest.split_at_checked(len.into()),
    }
}

/// Whether no payload of `run` is longer than `longest`.
pub fn are_within(run: &[u8], longest: usize) -> bool {
    let mut rest = run;
    // What is left cannot hold a longer one, which spares most runs the walk.
    while rest.len() > longest
        && let Some((payload, after)) = split_first(rest)
    {
        if payload.len() > longest {
            return false;
        }
        rest = after;
    }
    true
}

/// A number of whole messages, and the bytes that they take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// How many messages.
    pub count: usize,
    /// Their encoded length.
    pub len: usize,
}

/// The leading messages of a run that all have one size. Each length tells where the next one is, so a plain walk
/// waits for one load after another. Records of one size are common, and these need no such wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Uniform {
    /// How many there are.
    pub count: u32,
    /// The length of each one's payload.
    pub payload_len: u32,
}

impl Uniform {
    /// The bytes from one message to the next.
    #[inline]
    pub fn stride(self) -> usize {
        encoded_len(self.payload_len as usize)
    }
}

/// Measures the whole messages at the start of `run`.
pub fn scan(run: &[u8]) -> Extent {
    survey(run).0
}

/// What a walk of `run` can skip. `run` is no longer than a frame.
pub fn uniform(run: &[u8]) -> Uniform {
    let Some((first, _)) = split_first(run) else { return Uniform::default() };
    let messages = run.chunks_exact(encoded_len(first.len()));
    let count = if first.len() < LONG as usize {
        messages.take_while(|message| message[0] == run[0]).count()
    } else {
        messages.take_while(|message| message[..MAX_PREFIX_LEN] == run[..MAX_PREFIX_LEN]).count()
    };
    Uniform { count: count as u32, payload_len: first.len() as u32 }
}

/// Both [`scan`] and [`uniform`], for the price of one.
pub fn survey(run: &[u8]) -> (Extent, Uniform) {
    let uniform = uniform(run);
    let mut count = uniform.count as usize;
    let mut rest = &run[count * uniform.stride()..];
    while let Some((_, after)) = split_first(rest) {
        count += 1;
        rest = after;
    }
    (Extent { count, len: run.len() - rest.len() }, uniform)
}
