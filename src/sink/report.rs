//! How a sink is doing: one line in the log for each change of state.

use std::cell::{Cell, RefCell};

#[derive(Debug, Clone, PartialEq, Eq)]
enum State {
    Starting,
    Delivering,
    Retrying(String),
    Stopped(String),
}

pub struct Report {
    subscription: String,
    state: RefCell<State>,
    /// Since the relay started.
    skipped_rows: Cell<u64>,
}

impl Report {
    pub fn new(subscription: &str) -> Self {
        Self {
            subscription: subscription.to_owned(),
            state: RefCell::new(State::Starting),
            skipped_rows: Cell::new(0),
        }
    }

    pub fn delivering(&self) {
        self.enter(State::Delivering);
    }

    pub fn retrying(&self, cause: &str) {
        self.enter(State::Retrying(printable(cause)));
    }

    pub fn stopped(&self, cause: &str) {
        self.enter(State::Stopped(printable(cause)));
    }

    pub fn skipped(&self, what: &str) {
        self.skipped_rows.update(|count| count + 1);
        let count = self.skipped_rows.get();
        self.warn(&format!("skipped {what} ({count} skipped so far)"));
    }

    pub fn warn(&self, message: &str) {
        tracing::warn!("sink {}: {}", self.subscription, printable(message));
    }

    fn enter(&self, state: State) {
        if *self.state.borrow() == state {
            return;
        }
        let name = &self.subscription;
        match &state {
            State::Starting => {}
            State::Delivering => tracing::info!("sink {name}: delivering"),
            State::Retrying(cause) => tracing::warn!("sink {name}: {cause}; retrying"),
            State::Stopped(cause) => tracing::error!("sink {name} has stopped: {cause}"),
        }
        self.state.replace(state);
    }
}

/// Messages quote names and keys from the database, and what brokers say.
fn printable(text: &str) -> String {
    let mut line = String::new();
    for character in text.chars() {
        match character.is_control() {
            true => line.extend(character.escape_default()),
            false => line.push(character),
        }
    }
    line
}
