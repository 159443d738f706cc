//! The protocol's state machines behind their locks, as handles and connections share them.
//!
//! Locks are taken in this order, and never the other way round. No thread holds two of one kind.
//!
//! 1. a connection, in `io`, which others only ever try for while its event loop has it;
//! 2. a session on a server, or a shard of a client's writers;
//! 3. a client;
//! 4. a task;
//! 5. a server, which guards the allocator, the notices, the control queue and the tables of tasks and sessions;
//! 6. the buffer pool.
//!
//! An event loop's state and a waiter each have a lock too, under which none of these is taken.
//!
//! Wakers, hooks and the destructors of callers' buffers run only after these are released; see
//! [`Wakes`](crate::wake::Wakes).

mod delivery;
mod inbox;
mod outbox;
mod pairs;
mod sessions;
mod table;
mod writer;

pub use delivery::{Batch, Delivery, End, Lost, Marker, Messages, Overtaken, Payloads, Progress, Urgent};
pub(crate) use inbox::{Inbox, InboxTasks, Queue, SharedTask};
#[cfg(feature = "testing")]
pub(crate) use outbox::forget_sends;
pub(crate) use outbox::{Attached, Connection, Followup, Outbox, before_sleeping};
pub(crate) use pairs::Pairs;
pub(crate) use sessions::{ConnectionPermit, Incident, Membership, Sweeper};
pub(crate) use table::Session;
pub(crate) use writer::{Payload, Writer};
