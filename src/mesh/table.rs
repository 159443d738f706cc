//! Checks a table of names and addresses.

use super::Error;
use crate::Address;
use std::collections::BTreeMap;

/// What a handshake can carry.
const LONGEST_NAME: usize = 255;

/// A table as one of its workers sees it.
pub(super) struct Table {
    pub own: Address,
    pub peers: BTreeMap<String, Address>,
}

impl Table {
    pub fn new(
        own_name: &str,
        entries: impl IntoIterator<Item = (impl Into<String>, impl Into<Address>)>,
    ) -> Result<Self, Error> {
        let mut peers = BTreeMap::new();
        for (name, address) in entries {
            let (name, address) = (name.into(), address.into());
            if name.is_empty() {
                return Err(Error::EmptyName);
            }
            if let Err(cause) = check_entry(&name, &address, name == own_name) {
                return Err(Error::BadEntry { name, cause });
            }
            if peers.insert(name.clone(), address).is_some() {
                return Err(Error::DuplicateName(name));
            }
        }
        let own = peers.remove(own_name).ok_or_else(|| Error::UnknownName(own_name.into()))?;
        Ok(Self { own, peers })
    }
}

/// Finds now what a dial would, so that a bad table changes nothing.
fn check_entry(name: &str, address: &Address, is_own: bool) -> Result<(), crate::Error> {
    if name.len() > LONGEST_NAME {
        let problem = format!("the name is longer than {LONGEST_NAME} bytes");
        return Err(crate::Error::InvalidSetting { setting: "worker", problem });
    }
    if address.port()? == 0 && !is_own {
        let problem = "port 0 cannot be dialled".into();
        return Err(crate::Error::InvalidAddress { address: address.to_string(), problem });
    }
    Ok(())
}
