//! The boundary in memory on which a queue's payloads start.

/// A power of two, up to [`Alignment::LARGEST`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Alignment {
    mask: u16,
}

impl Alignment {
    pub const NONE: Self = Self { mask: 0 };
    pub const LARGEST: usize = 4096;
    /// A shorter payload starts anywhere.
    pub const SHORTEST_PAYLOAD: usize = 256;

    pub fn new(bytes: usize) -> Option<Self> {
        (bytes.is_power_of_two() && bytes <= Self::LARGEST).then(|| Self { mask: (bytes - 1) as u16 })
    }

    pub fn most_padding(self) -> usize {
        self.mask.into()
    }

    /// How many bytes have to be skipped at `start` before a payload of `len` bytes.
    #[inline]
    pub fn padding(self, start: *const u8, len: usize) -> usize {
        if len < Self::SHORTEST_PAYLOAD { 0 } else { start.addr().wrapping_neg() & self.most_padding() }
    }

    pub fn suits(self, payload: &[u8]) -> bool {
        self.padding(payload.as_ptr(), payload.len()) == 0
    }
}
