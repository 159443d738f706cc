//! Where a simulated network takes the place of a context's sockets and event loops.

use super::runtime::Runtime;
use super::server::Server;
use crate::address::Address;
use crate::config::{ClientConfig, ServerConfig};
use crate::endpoint::{LocalLink, Wakers};
use crate::error::Error;
use crate::shared::Outbox;
use std::sync::Arc;

/// The wakers of a local link that is yet to be made, and what starts it.
pub(crate) type LocalPlace = (Wakers, Box<dyn FnOnce(LocalLink)>);

/// The callers have checked the settings and the form of the address.
pub(crate) trait Simulator: Send + Sync {
    fn bind(&self, runtime: &Arc<Runtime>, address: &Address, config: &ServerConfig) -> Result<Server, Error>;

    fn dial(&self, runtime: &Runtime, address: &Address, config: ClientConfig) -> Result<Arc<Outbox>, Error>;

    fn reserve_local(&self) -> LocalPlace;

    fn is_driven_by_this_thread(&self) -> bool;
}
