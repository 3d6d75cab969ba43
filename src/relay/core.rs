//! One of the threads that serve connections.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use super::Worker;
use super::accept::{Arrival, Door, Port};
use crate::feed::{Publisher, Update, Window};
use crate::filter::{Matcher, TableFilter};
use crate::runtime::{self, Mailbox, Socket};
use crate::serve::{Catalog, Core, canal, mysql};

pub fn start(
    number: usize,
    core_count: usize,
    catalog: &Arc<Catalog>,
    filter: &Arc<TableFilter>,
    publishers: &mut [Publisher],
) -> io::Result<(Worker, Door)> {
    let updates = publishers
        .iter_mut()
        .map(Publisher::add_core)
        .collect::<io::Result<_>>()?;
    let (door, arrivals) = Door::new()?;
    let (catalog, matcher) = (Arc::clone(catalog), Matcher::new(Arc::clone(filter)));
    let worker = Worker::start(format!("core-{number}"), async move || {
        if let Err(error) = run(catalog, matcher, core_count, updates, arrivals).await {
            tracing::error!("core {number} cannot run: {error}");
        }
    })?;
    Ok((worker, door))
}

async fn run(
    catalog: Arc<Catalog>,
    matcher: Matcher,
    core_count: usize,
    updates: Vec<Mailbox<Update>>,
    arrivals: Mailbox<Arrival>,
) -> io::Result<()> {
    let shares = core_count * catalog.sources.len();
    let windows = (catalog.sources.iter().zip(updates))
        .map(|(source, updates)| Window::open(Arc::clone(&source.log), updates, shares))
        .collect::<io::Result<_>>()?;
    let (matcher, send_buffers) = (RefCell::new(matcher), mysql::SendBuffers::new(core_count));
    let core = Rc::new(Core {
        catalog,
        windows,
        matcher,
        send_buffers,
        batch_budget: canal::BatchBudget::new(core_count),
    });
    let mut arrivals = arrivals.open()?;
    while let Some(Arrival {
        stream,
        peer,
        port,
        seat,
    }) = arrivals.receive().await
    {
        let core = Rc::clone(&core);
        runtime::spawn(async move {
            match (Socket::adopt(stream), port) {
                (Ok(socket), Port::MySql(source)) => mysql::serve(core, socket, peer, source).await,
                (Ok(socket), Port::Canal) => canal::serve(core, socket, peer).await,
                (Err(error), _) => tracing::debug!("{peer}: {error}"),
            }
            drop(seat);
        });
    }
    // The ports have closed; those who are connected are served until the relay stops.
    std::future::pending().await
}
