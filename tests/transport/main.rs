//! The transport's behaviour through its public API, over real sockets.

#[path = "../support/mod.rs"]
mod support;

mod alignment;
mod api;
mod borrowing;
mod cancelling;
mod churn;
mod close;
mod columns;
mod consumers;
mod control;
mod credit;
mod eviction;
mod filling;
mod gathering;
mod handles;
mod jstorm;
mod leftovers;
mod local;
mod losses;
mod network;
mod order;
mod parts;
mod peers;
mod progress;
mod registration;
mod reporting;
mod rig;
mod room;
mod routes;
mod settings;
mod sizes;
mod stalls;
mod urgent;
mod watermarks;
