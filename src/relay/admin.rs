//! The entry point for signals and control requests to a running relay.

use std::sync::{Arc, Mutex};

use super::cluster::LeaderCommand;
use super::control::Request;
use super::cursor_admin::{CursorAction, CursorCommand};
use super::status_collector::StatusCollector;
use super::supervisor::{CommandOutput, Supervisor};
use crate::status::LastError;
use crate::store::lock;

pub(super) struct AdminHandle {
    pub collector: Arc<StatusCollector>,
    /// `None` once the relay is stopping.
    pub supervisor: Mutex<Option<Supervisor>>,
}

impl AdminHandle {
    pub(super) fn handle_request(&self, request: Request) -> Result<serde_json::Value, String> {
        let reply = match request {
            Request::Status => serde_json::to_value(self.collector.report()),
            Request::Reload => serde_json::to_value(self.reload()?),
            Request::TryCredentials => serde_json::to_value(self.command(|it| {
                Ok(CommandOutput {
                    lines: Vec::new(),
                    warnings: it.try_credentials(),
                })
            })?),
            Request::Cursor(command) => serde_json::to_value(self.run_cursor_command(command)?),
        };
        reply.map_err(|error| error.to_string())
    }

    /// In a cluster, the subscription's leader runs it, even if that is this relay.
    fn run_cursor_command(&self, command: CursorCommand) -> Result<CommandOutput, String> {
        let set = self.collector.relay_state.subscription_set();
        let subscription = set.subscriptions.get(&command.subscription);
        let Some((cluster, subscription)) = self.collector.cluster.as_ref().zip(subscription)
        else {
            return self.command(|it| it.run_cursor_command(&command));
        };
        let (name, stored, log) = (
            &subscription.name,
            &subscription.stored,
            &subscription.source.log,
        );
        // Only the relay that a replica is connected to knows where it is stopped.
        let blocked = stored.blocked_txn().filter(|_| {
            matches!(command.action, CursorAction::Step)
                && command.client.is_none()
                && !stored.role().is_active()
        });
        let Some((blocked, _)) = blocked else {
            return cluster.ask_leader(name, LeaderCommand::Cursor(command));
        };
        let start = blocked
            .extent(log)
            .and_then(|(start, _)| log.checkpoint_before(start));
        let start = start
            .map_err(|it| it.to_string())?
            .ok_or("the transaction is no longer in the log")?;
        cluster.ask_leader(name, LeaderCommand::SkipTransaction(start))?;
        self.command(|it| it.run_cursor_command(&command))
    }

    /// `None` once the relay is stopping.
    pub(super) fn with_supervisor<T>(&self, act: impl FnOnce(&mut Supervisor) -> T) -> Option<T> {
        lock(&self.supervisor).as_mut().map(act)
    }

    pub(super) fn reload(&self) -> Result<CommandOutput, String> {
        self.command(|supervisor| {
            let outcome = supervisor.reload();
            let message =
                (outcome.as_ref().err()).map(|error| format!("nothing was reloaded: {error}"));
            *lock(&self.collector.reload_error) = message.as_deref().map(LastError::now);
            message.iter().for_each(|it| tracing::error!("{it}"));
            outcome.map_err(|_| message.unwrap_or_default().into())
        })
    }

    pub(super) fn command(
        &self,
        act: impl FnOnce(&mut Supervisor) -> Result<CommandOutput, Box<dyn std::error::Error>>,
    ) -> Result<CommandOutput, String> {
        let mut supervisor = lock(&self.supervisor);
        let supervisor = (supervisor.as_mut()).ok_or("the relay is stopping; try again")?;
        let done = act(supervisor).map_err(|error| error.to_string())?;
        done.lines.iter().for_each(|line| tracing::info!("{line}"));
        done.warnings.iter().for_each(|it| tracing::warn!("{it}"));
        Ok(done)
    }
}
