//! The protocol core on an in-memory network with a fake clock. Every test here is deterministic.

mod calls;
mod cancelling;
mod corpus;
mod dice;
mod every_byte;
mod pair;
mod places;
mod protocol;
mod seeds;
mod signals;
mod targets;
mod violations;
mod world;
