//! The serialized forms that are not derived.

use super::ChannelTag;
use crate::peer::Peer;
use serde::ser::{Serialize, SerializeStruct, Serializer};

/// As its name, epoch and address. Its certificates are left out.
impl Serialize for Peer {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut peer = serializer.serialize_struct("Peer", 3)?;
        peer.serialize_field("name", self.name())?;
        peer.serialize_field("epoch", &self.epoch())?;
        peer.serialize_field("address", &self.address())?;
        peer.end()
    }
}

/// As the text that it prints as.
impl Serialize for ChannelTag {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
