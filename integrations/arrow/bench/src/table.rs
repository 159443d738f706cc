//! A table with the columns of TPC-H's `lineitem` and values from about the same ranges, or one of random bytes.

use arrow_array::cast::AsArray;
use arrow_array::types::Decimal128Type;
use arrow_array::{
    ArrayRef, Date32Array, Decimal128Array, Int32Array, Int64Array, RecordBatch, StringArray, StringViewArray,
};
use arrow_schema::SchemaRef;
use fastrand::Rng;
use std::num::Wrapping;
use std::sync::Arc;

const WORDS: &str = "account ask blithely bold carefully deposit even express final fluffily fox furiously haggle idea \
    instruction ironic nag package pending pinto platelet quickly regular request silent sleep slyly special the \
    theodolite unusual wake above across after along among beside cajole dependency excuse boost detect integrate";
const INSTRUCTIONS: [&str; 4] = ["DELIVER IN PERSON", "COLLECT COD", "NONE", "TAKE BACK RETURN"];
const MODES: [&str; 7] = ["REG AIR", "AIR", "RAIL", "SHIP", "TRUCK", "MAIL", "FOB"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Contents {
    /// Like TPC-H's lineitem
    Lineitem,
    /// The same, with its five text columns as views
    Views,
    /// Rows of 160 random bytes
    Random,
}

pub struct Table {
    pub batches: Arc<[RecordBatch]>,
    pub sum: Wrapping<i128>,
}

impl Table {
    pub const ROWS: usize = 1 << 18;

    /// Each batch has buffers of its own, as an operator's output does.
    pub fn new(batch_rows: usize, contents: Contents) -> Self {
        let mut rng = Rng::with_seed(1);
        let firsts = (0..Self::ROWS).step_by(batch_rows);
        let batch = |first| match contents {
            Contents::Random => random(&mut rng, batch_rows),
            _ => lineitem(&mut rng, first, batch_rows, contents == Contents::Views),
        };
        let batches: Vec<_> = firsts.map(batch).collect();
        let schema = batches[0].schema();
        let batches: Arc<[_]> = batches.into_iter().map(|batch| batch.with_schema(schema.clone()).unwrap()).collect();
        Self { sum: batches.iter().map(sum_of_quantity).sum(), batches }
    }

    pub fn schema(&self) -> SchemaRef {
        self.batches[0].schema()
    }

    pub fn repeated(&self, passes: usize) -> impl Iterator<Item = &RecordBatch> {
        (0..passes).flat_map(|_| self.batches.iter())
    }

    pub fn buffers(batch: &RecordBatch) -> Vec<arrow_buffer::Buffer> {
        batch.columns().iter().flat_map(|column| column.to_data().buffers().to_vec()).collect()
    }

    pub fn bytes(&self) -> usize {
        self.batches.iter().flat_map(Self::buffers).map(|buffer| buffer.len()).sum()
    }
}

pub fn sum_of_quantity(batch: &RecordBatch) -> Wrapping<i128> {
    batch.column(4).as_primitive::<Decimal128Type>().values().iter().copied().map(Wrapping).sum()
}

fn random(rng: &mut Rng, rows: usize) -> RecordBatch {
    let mut values = || Arc::new(Decimal128Array::from_iter_values((0..rows).map(|_| rng.i128(..)))) as ArrayRef;
    RecordBatch::try_from_iter((0..10).map(|column| (column.to_string(), values()))).unwrap()
}

fn lineitem(rng: &mut Rng, first: usize, rows: usize, as_views: bool) -> RecordBatch {
    let mut draw = |low, high| (0..rows).map(|_| rng.i64(low..=high)).collect::<Vec<_>>();
    let integers = |values: Vec<i64>| Arc::new(Int64Array::from(values)) as ArrayRef;
    let decimals = |values: Vec<i64>| {
        let values = Decimal128Array::from_iter_values(values.into_iter().map(i128::from));
        Arc::new(values.with_precision_and_scale(15, 2).unwrap()) as ArrayRef
    };
    let dates =
        |days: Vec<i64>| Arc::new(Date32Array::from_iter_values(days.iter().map(|&day| day as i32))) as ArrayRef;
    let texts = |values: Vec<&str>| match as_views {
        false => Arc::new(StringArray::from(values)) as ArrayRef,
        true => Arc::new(StringViewArray::from(values)),
    };
    let choices = |picks: Vec<i64>, from: &[&str]| texts(picks.into_iter().map(|pick| from[pick as usize]).collect());

    let words: Vec<_> = WORDS.split(' ').collect();
    let mut prose = Rng::with_seed(first as u64);
    let mut comment = || {
        let mut comment = (0..12).map(|_| words[prose.usize(..words.len())]).collect::<Vec<_>>().join(" ");
        comment.truncate(prose.usize(10..=43));
        comment
    };
    let comments: Vec<_> = (0..rows).map(|_| comment()).collect();

    RecordBatch::try_from_iter([
        ("l_orderkey", integers((first..first + rows).map(|row| row as i64 / 4 + 1).collect())),
        ("l_partkey", integers(draw(1, 200_000))),
        ("l_suppkey", integers(draw(1, 10_000))),
        ("l_linenumber", Arc::new(Int32Array::from_iter_values((0..rows as i32).map(|row| row % 4 + 1)))),
        ("l_quantity", decimals(draw(1, 50).into_iter().map(|units| units * 100).collect())),
        ("l_extendedprice", decimals(draw(90_000, 10_500_000))),
        ("l_discount", decimals(draw(0, 10))),
        ("l_tax", decimals(draw(0, 8))),
        ("l_returnflag", choices(draw(0, 2), &["A", "N", "R"])),
        ("l_linestatus", choices(draw(0, 1), &["F", "O"])),
        ("l_shipdate", dates(draw(8036, 10_561))),
        ("l_commitdate", dates(draw(8065, 10_530))),
        ("l_receiptdate", dates(draw(8037, 10_591))),
        ("l_shipinstruct", choices(draw(0, 3), &INSTRUCTIONS)),
        ("l_shipmode", choices(draw(0, 6), &MODES)),
        ("l_comment", texts(comments.iter().map(String::as_str).collect())),
    ])
    .unwrap()
}
