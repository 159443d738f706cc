//! Plans the messages that carry a batch, given what the receiver already has and what it would refuse.
//!
//! Planning changes nothing. The encoder learns of each message when the channel has taken it, so a plan can be given
//! up at any point.

use crate::arrays::trim::{self, Trim};
use crate::arrays::{conform, hidden};
use crate::error::SendError;
use crate::ipc::message::Message;
use crate::ipc::metadata::Writer;
use crate::ipc::schema::{self, count_dictionaries};
use crate::ipc::stream::Limits;
use crate::ipc::write::Body;
use arrow_array::cast::AsArray;
use arrow_array::{AnyDictionaryArray, Array, ArrayRef, RecordBatch};
use arrow_schema::{ArrowError, SchemaRef};
use std::collections::VecDeque;
use std::sync::Arc;

/// A dictionary of up to this many bytes is sent whole, however few of its values are used.
const SMALL_DICTIONARY: usize = 16 * 1024;
/// Rows that take no memory can be of any number, but a plan for them does take some.
const MOST_EXPANSIONS: usize = 1 << 16;

pub type Plan = VecDeque<Step>;

/// A message, and what the receiver has once it is sent.
#[derive(Clone, Debug)]
pub struct Step {
    pub message: Message,
    pub kind: Kind,
    dictionaries: Vec<(usize, Sent)>,
}

#[derive(Clone, Debug)]
pub enum Kind {
    Schema(SchemaRef),
    Dictionary,
    Rows,
}

/// What the receiver has of one dictionary.
#[derive(Clone, Debug)]
struct Sent {
    values: ArrayRef,
    extent: Extent,
    cost: Cost,
}

#[derive(Clone, Copy, Debug)]
enum Extent {
    Whole,
    /// Only the values that the last batch used. `rows` have been sent with this dictionary in that way.
    Part {
        rows: usize,
    },
}

/// What the receiver counts against its limits for a dictionary, with those that it refers to.
#[derive(Clone, Copy, Debug, Default)]
struct Cost {
    bytes: usize,
    expansion: usize,
}

#[derive(Default)]
pub struct Encoder {
    pub limits: Limits,
    schema: Option<SchemaRef>,
    dictionaries: Vec<Option<Sent>>,
    writer: Writer,
}

impl Encoder {
    /// Every message of the plan has at most `max_message_size` bytes, and the last has rows.
    pub fn plan(&mut self, batch: &RecordBatch, max_message_size: usize) -> Result<Plan, SendError> {
        let batch = conform::batch(batch)?;
        let mut planner = Planner::new(&mut self.writer, self.limits, max_message_size);
        match &mut self.schema {
            Some(sent) if schema::is_same(sent, batch.schema_ref()) => {
                // The next batch probably shares this one's schema, and then needs no comparison.
                *sent = batch.schema();
                planner.sent.clone_from(&self.dictionaries);
            }
            _ => planner.add_schema(batch.schema_ref())?,
        }
        if planner.try_add(&batch, false)?.is_some() {
            planner.trim = Trim::Always;
            planner.split(&hidden::strip(&batch)?, 0)?;
        }
        Ok(planner.plan)
    }

    pub fn record(&mut self, step: Step) {
        if let Kind::Schema(schema) = step.kind {
            self.schema = Some(schema);
            self.dictionaries.clear();
        }
        step.dictionaries.into_iter().for_each(|(id, sent)| _ = replace(&mut self.dictionaries, id, sent));
    }
}

struct Planner<'a> {
    writer: &'a mut Writer,
    limits: Limits,
    max_message_size: usize,
    trim: Trim,
    cut: Cut,
    plan: Plan,
    /// What the receiver has at the end of the plan so far.
    sent: Vec<Option<Sent>>,
    /// The sum of the bytes in `sent`.
    dictionary_bytes: usize,
    /// The changes to `sent` that no step has yet.
    changes: Vec<(usize, Sent)>,
    /// The worst of the present attempt.
    excess: Option<Excess>,
}

/// Which dictionaries have to go in parts, for the batch to fit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cut {
    None,
    Large,
    All,
}

/// By how much some messages are above a limit.
#[derive(Clone, Copy)]
struct Excess {
    of: Limit,
    size: usize,
    limit: usize,
    /// What may help, besides fewer rows.
    remedy: Cut,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Limit {
    MessageSize,
    DictionaryBytes,
    Expansion,
}

impl Excess {
    /// Rows differ in size, so this aims below the limit.
    fn pieces(self) -> usize {
        self.size.div_ceil((self.limit - self.limit / 8).max(1)).max(2)
    }

    fn of_row(self, row: usize) -> SendError {
        let Self { size, limit, .. } = self;
        match self.of {
            Limit::MessageSize => SendError::RowTooLarge { row, size, limit },
            Limit::DictionaryBytes => SendError::RowAboveLimit { row, size, setting: "max_dictionary_bytes", limit },
            Limit::Expansion => SendError::RowAboveLimit { row, size, setting: "max_expansion", limit },
        }
    }
}

impl<'a> Planner<'a> {
    fn new(writer: &'a mut Writer, limits: Limits, max_message_size: usize) -> Self {
        Self {
            writer,
            limits,
            max_message_size,
            trim: Trim::IfWorthIt,
            cut: Cut::None,
            plan: Plan::new(),
            sent: Vec::new(),
            dictionary_bytes: 0,
            changes: Vec::new(),
            excess: None,
        }
    }

    /// Adds `batch` in as many pieces as the limits demand.
    fn split(&mut self, batch: &RecordBatch, first_row: usize) -> Result<(), SendError> {
        let rows = batch.num_rows();
        let mut excess = self.try_add(batch, false)?;
        // The receiver may be short of room only because of the dictionaries that this batch replaces.
        if excess.is_some_and(|excess| excess.of == Limit::DictionaryBytes) && !self.sent.is_empty() {
            excess = self.try_add(batch, true)?;
        }
        let Some(excess) = excess else { return Ok(()) };
        let remedy = if rows <= 1 { Cut::All } else { excess.remedy };
        if remedy > self.cut {
            self.cut = remedy;
            return self.split(batch, first_row);
        }
        if rows <= 1 {
            return Err(excess.of_row(first_row));
        }
        if excess.of == Limit::Expansion && excess.pieces().min(rows) > MOST_EXPANSIONS {
            let Excess { size, limit, .. } = excess;
            let problem = format!("{size} values are over {MOST_EXPANSIONS} times `max_expansion`, which is {limit}");
            return Err(ArrowError::InvalidArgumentError(problem).into());
        }
        let per_piece = rows.div_ceil(excess.pieces());
        (0..rows)
            .step_by(per_piece)
            .try_for_each(|start| self.split(&batch.slice(start, per_piece.min(rows - start)), first_row + start))
    }

    /// Adds `batch` in one piece, or nothing if that is above a limit. With `afresh` the schema goes first once more,
    /// which has the receiver drop its dictionaries.
    fn try_add(&mut self, batch: &RecordBatch, afresh: bool) -> Result<Option<Excess>, SendError> {
        let (steps, sent) = (self.plan.len(), self.sent.clone());
        if afresh {
            self.add_schema(batch.schema_ref())?;
        }
        self.dictionary_bytes = self.sent.iter().flatten().map(|sent| sent.cost.bytes).sum();
        let (message, _) = self.message(batch.columns(), batch.num_rows(), None)?;
        self.add(message, Kind::Rows);
        if self.excess.is_some() {
            self.plan.truncate(steps);
            self.sent = sent;
        }
        Ok(self.excess.take())
    }

    fn add_schema(&mut self, schema: &SchemaRef) -> Result<(), SendError> {
        let (message, limit) = (schema::encode(schema)?, self.max_message_size.min(self.limits.max_schema_bytes));
        if message.size() > limit {
            return Err(SendError::SchemaTooLarge { size: message.size(), limit });
        }
        self.sent.clear();
        self.add(message, Kind::Schema(schema.clone()));
        Ok(())
    }

    /// A record batch, or with an id the values of that dictionary. The dictionaries that it needs are added first.
    fn message(&mut self, columns: &[ArrayRef], rows: usize, id: Option<usize>) -> Result<(Message, Cost), ArrowError> {
        let mut next_id = id.map_or(0, |id| id - count_dictionaries(columns[0].data_type()));
        let mut inner = Cost::default();
        let body = Body::new(columns, self.trim, &mut |array| {
            next_id += count_dictionaries(array.data_type());
            let (keys, cost) = self.provide_dictionary(next_id - 1, array)?;
            inner.bytes += cost.bytes;
            inner.expansion = inner.expansion.saturating_add(cost.expansion);
            Ok(keys)
        })?;
        let expansion = body.expansion(rows, inner.expansion);
        let message = body.finish(self.writer, rows, id);

        let remedy = if id.is_some() { Cut::Large } else { Cut::None };
        self.check(Excess { of: Limit::MessageSize, size: message.size(), limit: self.max_message_size, remedy });
        // A dictionary of a few bytes can describe any number of values.
        let remedy = if id.is_some() || inner.expansion > 0 { Cut::All } else { Cut::None };
        self.check(Excess { of: Limit::Expansion, size: expansion, limit: self.limits.max_expansion, remedy });
        let bytes = message.size() + inner.bytes;
        Ok((message, Cost { bytes, expansion }))
    }

    /// Also returns new keys if only a part of the dictionary is sent.
    fn provide_dictionary(
        &mut self,
        id: usize,
        array: &dyn AnyDictionaryArray,
    ) -> Result<(Option<ArrayRef>, Cost), ArrowError> {
        let values = array.values();
        let is_large = || values.get_buffer_memory_size() > SMALL_DICTIONARY;
        let must_cut = self.cut == Cut::All || self.cut == Cut::Large && is_large();
        let earlier_rows = match self.sent.get(id).and_then(Option::as_ref) {
            Some(&Sent { values: ref sent, extent: Extent::Whole, cost }) if !must_cut && is_same(sent, values) => {
                if !Arc::ptr_eq(sent, values) {
                    // The next batch probably shares this one's memory, and then needs no comparison.
                    self.change(id, Sent { values: values.clone(), extent: Extent::Whole, cost });
                }
                return Ok((None, cost));
            }
            Some(Sent { values: sent, extent: Extent::Part { rows }, .. })
                if sent.to_data().ptr_eq(&values.to_data()) =>
            {
                *rows
            }
            _ => 0,
        };
        // A large dictionary may serve one small batch or thousands. Sending parts until they have cost about as much
        // as the whole is never far from the best choice.
        let rows = earlier_rows + array.len();
        let is_premature = values.len() > rows + array.len() && is_large();
        if !is_premature && !must_cut {
            return Ok((None, self.add_dictionary(id, values, values, Extent::Whole)?));
        }
        let trimmed = trim::dictionary(array)?;
        let trimmed = trimmed.as_any_dictionary();
        let cost = self.add_dictionary(id, values, trimmed.values(), Extent::Part { rows })?;
        Ok((Some(trimmed.keys().slice(0, trimmed.len())), cost))
    }

    /// Sends `used`, which is that `extent` of `values`.
    fn add_dictionary(
        &mut self,
        id: usize,
        values: &ArrayRef,
        used: &ArrayRef,
        extent: Extent,
    ) -> Result<Cost, ArrowError> {
        let (message, cost) = self.message(std::slice::from_ref(used), used.len(), Some(id))?;
        self.change(id, Sent { values: values.clone(), extent, cost });
        self.add(message, Kind::Dictionary);
        let (size, limit) = (self.dictionary_bytes, self.limits.max_dictionary_bytes);
        self.check(Excess { of: Limit::DictionaryBytes, size, limit, remedy: Cut::Large });
        Ok(cost)
    }

    fn change(&mut self, id: usize, sent: Sent) {
        self.dictionary_bytes += sent.cost.bytes;
        self.dictionary_bytes -= replace(&mut self.sent, id, sent.clone()).map_or(0, |old| old.cost.bytes);
        self.changes.push((id, sent));
    }

    fn add(&mut self, message: Message, kind: Kind) {
        self.plan.push_back(Step { message, kind, dictionaries: std::mem::take(&mut self.changes) });
    }

    fn check(&mut self, new: Excess) {
        // An untried remedy comes first, since the sizes say little until it has been tried.
        let rank = |excess: Excess| (excess.remedy.max(self.cut), excess.pieces(), excess.size);
        if new.size > new.limit && self.excess.is_none_or(|old| rank(new) > rank(old)) {
            self.excess = Some(new);
        }
    }
}

fn replace(dictionaries: &mut Vec<Option<Sent>>, id: usize, sent: Sent) -> Option<Sent> {
    dictionaries.resize(dictionaries.len().max(id + 1), None);
    dictionaries[id].replace(sent)
}

/// Nested values count as the same only if they share memory: Arrow cannot compare all of them.
fn is_same(sent: &ArrayRef, offered: &ArrayRef) -> bool {
    Arc::ptr_eq(sent, offered) || {
        let (sent, offered) = (sent.to_data(), offered.to_data());
        sent.ptr_eq(&offered) || sent.child_data().is_empty() && sent == offered
    }
}
