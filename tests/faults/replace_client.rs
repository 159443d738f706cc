use std::{net::SocketAddr, time::Duration};
use taskwire::{Context, Error, IConnection, Routes, TaskId};

/// Gives `task` a new client, and returns how many messages the old one may have lost.
pub fn replace(context: &Context, routes: &Routes, task: TaskId, server: SocketAddr) -> Result<u64, Error> {
    let old = routes.get(task);
    routes.insert(task, context.connect_async(server)?);
    let loss = old.and_then(|old| old.close(Duration::ZERO).err());
    Ok(loss.map_or(0, |loss| loss.not_sent() + loss.unconfirmed()))
}
