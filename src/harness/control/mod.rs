//! How workers agree, over control messages. It is told the time, and has no thread, lock or socket.
//!
//! Apart from verdicts and the orders for checkpoints, every message states how things stand rather than what has
//! changed. So the latest one makes up for any that was lost, and a restarted worker or master catches up by itself.

mod checkpoints;
mod encoding;
mod master;
mod message;
mod throttle;

pub use checkpoints::Attempts;
pub use master::{Action, Master};
pub use message::{Attempt, Farewell, Heartbeat, Message, Orders, Phase, Standing, Verdicts, Wait};
pub use throttle::Pressure;
