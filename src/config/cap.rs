/// A limit in bytes. Left at its default, it gives way to what a long link needs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cap {
    Default(usize),
    Chosen(usize),
}

impl Cap {
    pub fn bytes(self) -> usize {
        let (Self::Default(bytes) | Self::Chosen(bytes)) = self;
        bytes
    }

    /// `share` is all or a part of the limit. Returns it, raised to `needed` if that is allowed.
    pub fn stretch(self, share: u64, needed: u64) -> u64 {
        match self {
            Self::Default(_) => share.max(needed),
            Self::Chosen(_) => share,
        }
    }

    /// The limit itself, raised to `needed` if that is allowed.
    pub fn stretched_to(self, needed: u64) -> u64 {
        self.stretch(self.bytes() as u64, needed)
    }
}
