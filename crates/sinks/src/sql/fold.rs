//! Folds many row changes into a few statements with the same result. No I/O.
//!
//! Changes to a table without dependencies are folded by key into at most one delete, update and
//! insert per row, applied in that order. That order may violate a unique index that the original
//! order would not. The applier then falls back to the original order.

use binlog::rows::Operation;
use foldhash::HashMap;

use super::binding::{RowChange, TableBinding};
use super::events::LoggedRow;
use super::text::{Operand, Param};

/// Rows for one statement, or for several of the same kind. All omit the same columns.
pub(super) struct StatementGroup<'r> {
    pub binding: &'r TableBinding,
    pub operation: Operation,
    pub items: Vec<StatementRow<'r>>,
    pub checks_foreign_keys: bool,
    /// Whether more rows may be added.
    is_open: bool,
}

/// One row of a statement, which may be the result of several changes.
#[derive(Clone)]
pub(super) struct StatementRow<'r> {
    pub key: &'r [Operand],
    pub values: Vec<&'r Operand>,
    pub moves: bool,
    /// Set if the row is applied as a binlog event, which then holds for its whole group.
    pub logged: Option<&'r LoggedRow>,
    /// As in [`RowChange`]. It is the same within a group, and `None` for folded changes.
    pub time_zone: Option<&'r str>,
}

/// The net effect of several changes on the row with one key.
struct NetChange<'r> {
    key: &'r [Operand],
    existed: bool,
    was_deleted: bool,
    /// `None` if the row ends up deleted.
    values: Option<Vec<&'r Operand>>,
}

/// Changes whose relative order matters.
#[derive(Default)]
struct OrderedChanges<'r> {
    steps: Vec<StatementGroup<'r>>,
    /// The table whose changes are being folded.
    binding: Option<&'r TableBinding>,
    nets: Vec<NetChange<'r>>,
    by_key: HashMap<&'r [Operand], usize>,
    /// The last row that was inserted and then deleted, which must still advance AUTO_INCREMENT.
    transient: Option<(usize, Vec<&'r Operand>)>,
}

/// If `may_have_existing_rows` is set, an inserted row may already be in the target, so a later
/// delete of it must still run.
pub(crate) fn steps<'r>(
    changes: impl Iterator<Item = (&'r TableBinding, &'r RowChange)> + Clone,
    may_have_existing_rows: bool,
) -> Vec<StatementGroup<'r>> {
    let keeps_all_order = changes
        .clone()
        .any(|(binding, _)| binding.dependencies.has_triggers);
    let (mut groups, mut by_table) = (
        vec![OrderedChanges::default()],
        HashMap::<&str, usize>::default(),
    );
    for (binding, change) in changes {
        if keeps_all_order || binding.dependencies.is_child || binding.dependencies.is_parent {
            groups[0].keep(binding, change, change.checks_foreign_keys);
            continue;
        }
        let index = *by_table.entry(&binding.table).or_insert_with(|| {
            groups.push(OrderedChanges::default());
            groups.len() - 1
        });
        let group = &mut groups[index];
        let may_have_existing_rows = may_have_existing_rows || binding.is_idempotent();
        if !is_foldable(binding, change) {
            group.keep(binding, change, !binding.is_mirror);
        } else if !group.fold(binding, change, may_have_existing_rows) {
            group.flush();
            group.fold(binding, change, may_have_existing_rows);
        }
    }
    groups.iter_mut().for_each(OrderedChanges::flush);
    groups.into_iter().flat_map(|group| group.steps).collect()
}

fn is_foldable(binding: &TableBinding, change: &RowChange) -> bool {
    let is_value = |it: &Operand| matches!(it, Operand::Plain(param) if *param != Param::Null);
    binding.is_key_unique
        && binding.is_transactional
        && binding.event_of(change).is_none()
        && !change.moves
        && !binding.lacks_generated(change.values.iter())
        && change.key.iter().all(is_value)
        && !(change.values.iter()).any(|it| matches!(it, Operand::Edited(_)))
}

impl<'r> StatementRow<'r> {
    pub(super) fn of(change: &'r RowChange) -> Self {
        Self {
            key: &change.key,
            values: change.values.iter().collect(),
            moves: change.moves,
            time_zone: change.time_zone.as_deref(),
            logged: None,
        }
    }

    pub(super) fn folded(key: &'r [Operand], values: Vec<&'r Operand>) -> Self {
        Self {
            key,
            values,
            moves: false,
            logged: None,
            time_zone: None,
        }
    }

    pub(super) fn is_whole(&self) -> bool {
        !self.values.iter().any(|it| it.is_absent())
    }

    pub(crate) fn has_edits(&self) -> bool {
        self.values
            .iter()
            .any(|it| matches!(it, Operand::Edited(_)))
    }

    fn has_same_columns_as(&self, other: &Self) -> bool {
        (self.values.iter().zip(&other.values)).all(|(a, b)| a.is_absent() == b.is_absent())
    }
}

impl<'r> OrderedChanges<'r> {
    /// Adds a change without folding. Only consecutive inserts or events share a statement.
    fn keep(&mut self, binding: &'r TableBinding, change: &'r RowChange, checks: bool) {
        self.flush();
        let item = StatementRow {
            logged: binding.event_of(change),
            ..StatementRow::of(change)
        };
        let may_share = change.operation == Operation::Insert;
        self.push(binding, change.operation, item, checks, may_share);
    }

    /// Folds a change into the earlier ones. Returns false if it cannot be combined with them.
    fn fold(
        &mut self,
        binding: &'r TableBinding,
        change: &'r RowChange,
        keeps_deletes: bool,
    ) -> bool {
        if !std::ptr::eq(*self.binding.get_or_insert(binding), binding) {
            return false;
        }
        let (operation, values) = (change.operation, || change.values.iter().collect());
        let index = *self.by_key.entry(&change.key).or_insert(self.nets.len());
        let Some(net) = self.nets.get_mut(index) else {
            self.nets.push(NetChange {
                key: &change.key,
                existed: operation != Operation::Insert,
                was_deleted: operation == Operation::Delete,
                values: (operation != Operation::Delete).then(values),
            });
            return true;
        };
        match (operation, &mut net.values) {
            (Operation::Insert, None) => net.values = Some(values()),
            // The row was marked as deleted.
            (Operation::Insert, Some(_))
                if binding.deletion_mark.is_some()
                    && !change.values.iter().any(Operand::is_absent) =>
            {
                net.values = Some(values());
            }
            (Operation::Update, Some(known)) => {
                let pairs = known.iter_mut().zip(&change.values);
                pairs
                    .filter(|(_, new)| !new.is_absent())
                    .for_each(|(old, new)| *old = new);
            }
            (Operation::Delete, Some(_)) if net.existed || !keeps_deletes => {
                let is_later = self.transient.as_ref().is_none_or(|(it, _)| *it < index);
                let values = net.values.take();
                if !net.existed && binding.has_counter && is_later {
                    self.transient = values.map(|values| (index, values));
                }
                net.was_deleted = true;
            }
            _ => return false,
        }
        true
    }

    /// Turns the folded changes into statement groups.
    fn flush(&mut self) {
        let Some(binding) = self.binding.take() else {
            return;
        };
        self.by_key = HashMap::default();
        let (mut deletes, mut updates, mut inserts) = (Vec::new(), Vec::new(), Vec::new());
        if let Some((index, values)) = self.transient.take()
            && self.nets[index..]
                .iter()
                .all(|net| net.existed || net.values.is_none())
        {
            for (operation, values) in
                [(Operation::Insert, values), (Operation::Delete, Vec::new())]
            {
                let item = StatementRow::folded(self.nets[index].key, values);
                self.push(binding, operation, item, false, false);
            }
        }
        for net in self.nets.drain(..) {
            let item = |values| StatementRow::folded(net.key, values);
            match (net.existed, net.values.map(item)) {
                (false, None) => {}
                (false, Some(new)) => inserts.push(new),
                (true, None) => deletes.push(item(Vec::new())),
                (true, Some(new))
                    if net.was_deleted && !(binding.covers_target && new.is_whole()) =>
                {
                    deletes.push(item(Vec::new()));
                    inserts.push(new);
                }
                (true, Some(new)) => updates.push(new),
            }
        }
        use Operation::{Delete, Insert, Update};
        for (operation, mut items) in [(Delete, deletes), (Update, updates), (Insert, inserts)] {
            if !items.iter().all(StatementRow::is_whole) {
                let shape =
                    |item: &StatementRow<'_>| item.values.iter().map(|it| it.is_absent()).collect();
                items.sort_by_cached_key::<Vec<_>, _>(shape);
            }
            for item in items {
                self.push(binding, operation, item, !binding.is_mirror, true);
            }
            // Close the group, since later changes may have the same keys.
            if let Some(last) = self.steps.last_mut() {
                last.is_open = false;
            }
        }
    }

    fn push(
        &mut self,
        binding: &'r TableBinding,
        operation: Operation,
        item: StatementRow<'r>,
        checks_foreign_keys: bool,
        may_share: bool,
    ) {
        let is_event = item.logged.is_some();
        let is_open = is_event || (may_share && item.values.iter().all(|it| it.is_simple()));
        match self.steps.last_mut() {
            Some(last)
                if is_open
                    && last.is_open
                    && std::ptr::eq(last.binding, binding)
                    && last.checks_foreign_keys == checks_foreign_keys
                    && last.items[0].time_zone == item.time_zone
                    && last.items[0].logged.is_some() == is_event
                    && (is_event
                        || (last.operation == operation
                            && item.has_same_columns_as(&last.items[0]))) =>
            {
                last.items.push(item);
            }
            _ => self.steps.push(StatementGroup {
                binding,
                operation,
                items: vec![item],
                checks_foreign_keys,
                is_open,
            }),
        }
    }
}

#[cfg(test)]
mod tests;
