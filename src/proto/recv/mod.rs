//! The receiving side of a session: from records to a consumer's deliveries, and back from those to credit.

mod allocator;
mod channel;
mod control;
mod estimate;
mod items;
mod missed;
mod notices;
mod places;
mod remotes;
mod reservations;
mod routes;
mod server;
mod share;
mod task;
mod turns;
mod watermark;
mod window;

pub(crate) use allocator::Resource;
pub(crate) use channel::{Arrival, Key, Taken};
pub(crate) use items::{Item, Origin, SHORTEST_SEPARATE_RUN};
pub(crate) use notices::SessionId;
pub(crate) use remotes::{Presence, Remote};
pub(crate) use routes::{Routes, Tasks};
pub(crate) use server::{Access, Call, Common};
pub(crate) use task::{NewChannel, Stage, Task};
