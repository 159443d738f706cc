//! A mesh's clients, and the losses of those that it has replaced.

use crate::wake::Wakes;
use crate::{AsyncClient, FlushError, LostReason};
use std::collections::{BTreeMap, VecDeque};

/// For each peer, this many replaced clients are kept for the engine to take their losses.
const MOST_RETIRED: usize = 16;

/// All by the name of their worker. Ending a client can run the engine's wakers, so that is left to a [`Wakes`].
#[derive(Default)]
pub(super) struct Clients {
    /// Those that the engine is given. The local one is under this worker's own name.
    current: BTreeMap<String, AsyncClient>,
    /// Those that dial on after a loss, and that nobody has sent with.
    standby: BTreeMap<String, AsyncClient>,
    retired: BTreeMap<String, Retired>,
}

#[derive(Default)]
struct Retired {
    clients: VecDeque<AsyncClient>,
    /// The first loss of those that are no longer kept.
    settled: Option<FlushError>,
}

impl Clients {
    pub fn current(&self, name: &str) -> Option<&AsyncClient> {
        self.current.get(name)
    }

    pub fn latest(&self, name: &str) -> Option<&AsyncClient> {
        self.standby.get(name).or(self.current.get(name))
    }

    pub fn all(&self) -> Vec<AsyncClient> {
        self.current.values().chain(self.standby.values()).cloned().collect()
    }

    pub fn insert(&mut self, name: &str, client: AsyncClient, is_standby: bool, later: &mut Wakes) {
        if is_standby {
            abort(self.standby.insert(name.into(), client), later);
        } else {
            self.remove(name, later);
            self.current.insert(name.into(), client);
        }
    }

    pub fn hand_out(&mut self, name: &str, later: &mut Wakes) {
        self.standby.remove(name).into_iter().for_each(|client| self.insert(name, client, false, later));
    }

    /// The client has ended, or is about to.
    pub fn remove(&mut self, name: &str, later: &mut Wakes) {
        abort(self.standby.remove(name), later);
        let Some(client) = self.current.remove(name) else { return };
        let Retired { clients, settled } = self.retired.entry(name.into()).or_default();
        let is_blameless = |client: &AsyncClient| client.lost_reason().is_some() && client.loss().is_none();
        let (mut dropped, kept): (VecDeque<_>, _) = clients.drain(..).chain([client]).partition(is_blameless);
        *clients = kept;
        if clients.len() > MOST_RETIRED {
            dropped.extend(clients.pop_front().inspect(|oldest| *settled = settled.take().or(oldest.loss())));
        }
        later.call(move || drop(dropped));
    }

    pub fn dismiss_standby(&mut self, later: &mut Wakes) {
        abort(std::mem::take(&mut self.standby).into_values(), later);
    }

    pub fn forgive(&mut self, later: &mut Wakes) {
        self.dismiss_standby(later);
        let Self { current, retired, .. } = std::mem::take(self);
        abort(current.into_values().chain(retired.into_values().flat_map(|retired| retired.clients)), later);
    }

    /// Every client that the engine has been given and that may have a loss, each peer's oldest first.
    pub fn given(&self) -> Vec<(String, AsyncClient)> {
        let retired = self.retired.iter().flat_map(|(name, it)| it.clients.iter().map(move |client| (name, client)));
        retired.chain(&self.current).map(|(name, client)| (name.clone(), client.clone())).collect()
    }

    /// The workers that may lack messages.
    pub fn undelivered(&self) -> Vec<String> {
        let lossy = self.given().into_iter().filter(|(_, client)| client.loss().is_some());
        lossy.map(|(name, _)| name).chain(self.settled().into_keys()).collect()
    }

    /// The losses of the clients that are no longer kept.
    pub fn settled(&self) -> BTreeMap<String, FlushError> {
        self.retired.iter().filter_map(|(name, it)| Some((name.clone(), it.settled.clone()?))).collect()
    }
}

/// Ends a client, which goes on reporting what that loses. If it is nothing, its `close` has nothing to report.
pub(super) fn fail(client: &AsyncClient, reason: &LostReason) {
    if client.lost_reason().is_none() {
        client.fail(reason);
        if client.loss().is_none() {
            client.abort();
        }
    }
}

fn abort(clients: impl IntoIterator<Item = AsyncClient>, later: &mut Wakes) {
    clients.into_iter().for_each(|client| later.call(move || client.abort()));
}
