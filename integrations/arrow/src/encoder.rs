//! Plans the messages that carry a batch, given what the receiver already has.
//!
//! Planning changes nothing. The encoder learns of each message when the channel has taken it, so a plan can be given
//! up at any point.

use crate::error::SendError;
use crate::ipc::message::Message;
use crate::ipc::metadata::Writer;
use crate::ipc::schema::{self, count_dictionaries};
use crate::ipc::write::Body;
use crate::trim::{self, Trim};
use arrow_array::{AnyDictionaryArray, Array, ArrayRef, RecordBatch};
use arrow_schema::{ArrowError, SchemaRef};
use std::collections::VecDeque;
use std::sync::Arc;

/// A dictionary of up to this many bytes is sent whole, however few of its values are used.
const SMALL_DICTIONARY: usize = 16 * 1024;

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
#[derive(Clone, Debug, Default)]
enum Sent {
    #[default]
    Nothing,
    Whole(ArrayRef),
    /// Only the values that the last batch used. `rows` have been sent with this dictionary in that way.
    Part {
        of: ArrayRef,
        rows: usize,
    },
}

#[derive(Default)]
pub struct Encoder {
    schema: Option<SchemaRef>,
    dictionaries: Vec<Sent>,
    writer: Writer,
}

impl Encoder {
    /// Every message of the plan has at most `limit` bytes, and the last has rows.
    pub fn plan(&mut self, batch: &RecordBatch, limit: usize) -> Result<Plan, SendError> {
        let mut planner = Planner::new(&mut self.writer, limit);
        if self.schema.as_ref() == Some(batch.schema_ref()) {
            planner.sent.clone_from(&self.dictionaries);
        } else {
            let message = schema::encode(batch.schema_ref())?;
            if message.size() > limit {
                return Err(SendError::SchemaTooLarge { size: message.size(), limit });
            }
            planner.add(message, Kind::Schema(batch.schema()));
        }
        if planner.add_if_it_fits(batch)?.is_err() {
            planner.trim = Trim::Always;
            planner.split(batch, 0)?;
        }
        Ok(planner.plan)
    }

    pub fn record(&mut self, step: Step) {
        if let Kind::Schema(schema) = step.kind {
            self.schema = Some(schema);
            self.dictionaries.clear();
        }
        step.dictionaries.into_iter().for_each(|(id, sent)| set(&mut self.dictionaries, id, sent));
    }
}

struct Planner<'a> {
    writer: &'a mut Writer,
    limit: usize,
    trim: Trim,
    plan: Plan,
    /// What the receiver has at the end of the plan so far.
    sent: Vec<Sent>,
    /// The changes to `sent` that no step has yet.
    changes: Vec<(usize, Sent)>,
    rows: usize,
}

/// The size of a message that is above the limit.
struct Oversize(usize);

impl<'a> Planner<'a> {
    fn new(writer: &'a mut Writer, limit: usize) -> Self {
        let trim = Trim::IfWorthIt;
        Self { writer, limit, trim, plan: Plan::new(), sent: Vec::new(), changes: Vec::new(), rows: 0 }
    }

    fn split(&mut self, batch: &RecordBatch, first_row: usize) -> Result<(), SendError> {
        let Err(Oversize(size)) = self.add_if_it_fits(batch)? else { return Ok(()) };
        let rows = batch.num_rows();
        if rows <= 1 {
            return Err(SendError::RowTooLarge { row: first_row, size, limit: self.limit });
        }
        // Rows differ in size, so aim below the limit.
        let per_piece = rows.div_ceil(size.div_ceil(self.limit - self.limit / 8));
        (0..rows)
            .step_by(per_piece)
            .try_for_each(|start| self.split(&batch.slice(start, per_piece.min(rows - start)), first_row + start))
    }

    fn add_if_it_fits(&mut self, batch: &RecordBatch) -> Result<Result<(), Oversize>, ArrowError> {
        let (steps, sent) = (self.plan.len(), self.sent.clone());
        self.rows = batch.num_rows();
        let message = self.body(batch.columns(), 0)?.finish(self.writer, batch.num_rows(), None);
        self.add(message, Kind::Rows);
        let largest = self.plan.range(steps..).map(|step| step.message.size()).max().unwrap_or(0);
        if largest <= self.limit {
            return Ok(Ok(()));
        }
        self.plan.truncate(steps);
        self.sent = sent;
        Ok(Err(Oversize(largest)))
    }

    fn body(&mut self, columns: &[ArrayRef], mut next_id: usize) -> Result<Body, ArrowError> {
        Body::new(columns, self.trim, &mut |array| {
            next_id += count_dictionaries(array.data_type());
            self.provide_dictionary(next_id - 1, array)
        })
    }

    /// Returns new keys if only a part of the dictionary is sent.
    fn provide_dictionary(
        &mut self,
        id: usize,
        array: &dyn AnyDictionaryArray,
    ) -> Result<Option<ArrayRef>, ArrowError> {
        let values = array.values();
        let earlier_rows = match self.sent.get(id) {
            Some(Sent::Whole(sent)) if Arc::ptr_eq(sent, values) => return Ok(None),
            Some(Sent::Whole(sent)) if is_same(sent, values) => {
                // The next batch probably shares this one's memory, and then needs no comparison.
                self.change(id, Sent::Whole(values.clone()));
                return Ok(None);
            }
            Some(Sent::Part { of, rows }) if of.to_data().ptr_eq(&values.to_data()) => *rows,
            _ => 0,
        };
        // A large dictionary may serve one small batch or thousands. Sending parts until they have cost about as much
        // as the whole is never far from the best choice.
        let (rows, size) = (earlier_rows + array.len(), values.get_buffer_memory_size());
        let is_premature = size > SMALL_DICTIONARY && values.len() > rows + array.len();
        let may_not_fit = self.trim == Trim::Always && (size > self.limit / 2 || self.rows <= 1);
        if !is_premature && !may_not_fit {
            return self.add_dictionary(id, values, Sent::Whole(values.clone())).map(|()| None);
        }
        let (keys, used) = trim::dictionary(array)?;
        self.add_dictionary(id, &used, Sent::Part { of: values.clone(), rows })?;
        Ok(Some(keys))
    }

    fn add_dictionary(&mut self, id: usize, values: &ArrayRef, sent: Sent) -> Result<(), ArrowError> {
        let body = self.body(std::slice::from_ref(values), id - count_dictionaries(values.data_type()))?;
        let message = body.finish(self.writer, values.len(), Some(id));
        self.change(id, sent);
        self.add(message, Kind::Dictionary);
        Ok(())
    }

    fn change(&mut self, id: usize, sent: Sent) {
        set(&mut self.sent, id, sent.clone());
        self.changes.push((id, sent));
    }

    fn add(&mut self, message: Message, kind: Kind) {
        self.plan.push_back(Step { message, kind, dictionaries: std::mem::take(&mut self.changes) });
    }
}

fn set(dictionaries: &mut Vec<Sent>, id: usize, sent: Sent) {
    dictionaries.resize_with(dictionaries.len().max(id + 1), Sent::default);
    dictionaries[id] = sent;
}

/// Nested values count as the same only if they share memory: Arrow cannot compare all of them.
fn is_same(sent: &ArrayRef, offered: &ArrayRef) -> bool {
    let (sent, offered) = (sent.to_data(), offered.to_data());
    sent.ptr_eq(&offered) || sent.child_data().is_empty() && sent == offered
}
