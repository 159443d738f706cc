//! A cluster, as one of its processes sees it.

use crate::error::Error;
use taskwire::Address;

/// Timely's framing may change with any release, so its version is part of what processes have to agree on.
const DIALECT: &str = "timely 0.32";
const BYTE_ORDER_MARK: char = '\u{feff}';

pub(crate) struct Shape {
    process: usize,
    threads: usize,
    addresses: Vec<String>,
}

impl Shape {
    pub fn new(process: usize, threads: usize, addresses: Vec<String>) -> Result<Self, Error> {
        if process >= addresses.len() {
            return Err(Error::Config(format!("there is no process {process} among {} addresses", addresses.len())));
        }
        if threads == 0 {
            return Err(Error::Config("a process needs at least one thread".into()));
        }
        // Timely hands over a host file's lines as they are.
        let addresses = addresses.iter().map(|line| line.trim_start_matches(BYTE_ORDER_MARK).trim().into()).collect();
        Ok(Self { process, threads, addresses })
    }

    pub fn process(&self) -> usize {
        self.process
    }

    pub fn processes(&self) -> usize {
        self.addresses.len()
    }

    pub fn peers(&self) -> impl Iterator<Item = usize> {
        (0..self.addresses.len()).filter(|&process| process != self.process)
    }

    pub fn address(&self, process: usize) -> &str {
        &self.addresses[process]
    }

    /// Refuses what is no address, and says where to mend it.
    pub fn check_address(&self, process: usize) -> Result<(), Error> {
        let (address, line) = (self.address(process), process + 1);
        if address.is_empty() || address.starts_with('#') {
            let kind = if address.is_empty() { "blank" } else { "a comment" };
            let problem = format!("process {process} has no address: line {line} of the host list is {kind}");
            return Err(Error::Config(format!("{problem}, and timely counts every line")));
        }
        Address::from(address).port().map(drop).map_err(|mut error| {
            if let taskwire::Error::InvalidAddress { problem, .. } = &mut error {
                *problem += &format!(" (line {line} of the host list, for process {process})");
            }
            error.into()
        })
    }

    /// The name of `process` in the mesh. It has all that processes have to agree on, so each handshake checks that.
    /// Addresses are left out, as each process may reach it by another.
    pub fn name_of(&self, process: usize) -> String {
        format!("process {process} of {}, threads: {}, {DIALECT}", self.addresses.len(), self.threads)
    }
}
