//! The lines that pass between the supervisor and a worker, over the worker's standard input and output.

use crate::Result;
use std::fmt;
use std::net::SocketAddr;

/// Tells a worker to drop what it is doing, and to go on from the last complete checkpoint.
pub struct Order {
    pub epoch: u64,
    /// The position at which the input ends.
    pub end: u64,
    /// By the workers' indices.
    pub addresses: Vec<SocketAddr>,
}

impl Order {
    pub fn parse(line: &str) -> Result<Self> {
        let words: Vec<_> = line.split(' ').collect();
        let [epoch, end, addresses @ ..] = &words[..] else { return Err(format!("bad order {line:?}").into()) };
        let addresses = addresses.iter().map(|address| Ok(address.parse()?)).collect::<Result<_>>()?;
        Ok(Self { epoch: epoch.parse()?, end: end.parse()?, addresses })
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.epoch, self.end)?;
        self.addresses.iter().try_for_each(|address| write!(f, " {address}"))
    }
}

pub enum Report {
    Listening(SocketAddr),
    /// The worker's part of a checkpoint is on disk.
    Stored {
        epoch: u64,
        id: u64,
    },
    /// The worker has given this epoch up, and waits for the next order.
    Stopped {
        epoch: u64,
        cause: String,
    },
}

impl Report {
    pub fn parse(line: &str) -> Result<Self> {
        match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["listening", address] => Ok(Self::Listening(address.parse()?)),
            ["stored", epoch, id] => Ok(Self::Stored { epoch: epoch.parse()?, id: id.parse()? }),
            ["stopped", epoch, cause] => Ok(Self::Stopped { epoch: epoch.parse()?, cause: cause.into() }),
            _ => Err(format!("bad report {line:?}").into()),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listening(address) => write!(f, "listening {address}"),
            Self::Stored { epoch, id } => write!(f, "stored {epoch} {id}"),
            Self::Stopped { epoch, cause } => write!(f, "stopped {epoch} {cause}"),
        }
    }
}
