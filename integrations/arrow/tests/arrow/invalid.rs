//! What a receiver does with bytes that no sender would send.

use crate::arbitrary::Arbitrary;
use crate::fuzzed;
use crate::link::*;
use crate::support::{DEADLINE, serve};
use arrow_array::types::Int32Type;
use arrow_array::*;
use arrow_buffer::Buffer;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::{DataType, Field, Schema};
use futures::FutureExt;
use futures::executor::block_on;
use std::sync::Arc;
use std::time::Duration;
use taskwire::checkpoint::Input;
use taskwire::{Bytes, ClientConfig, ServerConfig, TaskId};
use taskwire_arrow::{BatchReceiver, BatchSender, DecodeError, Decoder, Event, Problem, RecvError};

fn messages(batches: &[RecordBatch]) -> Vec<Bytes> {
    encode(&serve(ServerConfig::new()).1, batches)
}

fn decode(mut decoder: Decoder, messages: Vec<Bytes>) -> Result<Vec<RecordBatch>, DecodeError> {
    messages.into_iter().filter_map(|payload| decoder.replay(Input::new(SOURCE, TARGET), payload).transpose()).collect()
}

/// The error for `batch`, once the last `old` in its last message has become `new`.
fn damaged(batch: RecordBatch, old: &[u8], new: &[u8]) -> String {
    let mut messages = messages(&[batch]);
    let mut last = messages.pop().unwrap().to_vec();
    let start = last.windows(old.len()).rposition(|window| window == old).unwrap();
    last[start..start + new.len()].copy_from_slice(new);
    messages.push(last.into());
    decode(Decoder::new(), messages).unwrap_err().to_string()
}

#[track_caller]
fn assert_above(setting: &str, result: Result<Vec<RecordBatch>, DecodeError>) {
    let error = result.map(drop).unwrap_err();
    assert!(matches!(error.problem(), Problem::AboveLimit { setting: named, .. } if *named == setting), "{error}");
}

#[test]
fn an_error_names_its_channel_and_is_the_last_of_it() {
    let link = Link::with(ServerConfig::new(), ClientConfig::new().name("worker-3"));
    let (mut channel, mut receiver) = (link.channel(SOURCE), BatchReceiver::new(link.queue(TARGET)));
    let valid = messages(&[numbers(0..3)]);
    [&valid[0][..], &valid[1], b"not Arrow", &valid[0], &valid[1]]
        .iter()
        .for_each(|payload| channel.send(payload).unwrap());
    channel.send_marker(b"barrier").unwrap();
    channel.finish().unwrap();

    let Event::Rows(intact) = event(&mut receiver) else { panic!("expected rows") };
    let Err(RecvError::Decode(error)) = receiver.recv_timeout(DEADLINE) else { panic!("expected an error") };
    assert_eq!((error.channel(), error.input()), (Some(intact.channel()), Input::new(SOURCE, TARGET)));
    let text = error.to_string();
    assert!(
        ["from task 1 ", "worker-3", "to task 7", "does not start as"].iter().all(|part| text.contains(part)),
        "{text}"
    );

    // A pair's next channel delivers after the last one's end.
    BatchSender::new(link.channel(SOURCE)).send(&numbers(5..6)).unwrap();
    assert_eq!(batch(&mut receiver), numbers(5..6));
    assert!(matches!(event(&mut receiver), Event::Lost(_)));
    assert_eq!(receiver.decoder().channels(), 0);
}

#[test]
fn a_channel_cannot_use_anothers_schema() {
    let link = Link::new();
    let (mut sender, mut receiver) = link.ends();
    sender.send(&numbers(0..3)).unwrap();
    batch(&mut receiver);
    link.channel(TaskId(2)).send(&messages(&[numbers(0..3)])[1]).unwrap();
    assert!(receiver.recv_timeout(DEADLINE).unwrap_err().to_string().contains("the first message is not a schema"));
}

#[test]
fn values_are_validated() {
    let texts = || batch_of(StringArray::from(vec!["one", "twö", "six"]));
    assert!(damaged(texts(), b"one", b"\xffne").contains("UTF-8"));
    assert!(damaged(texts(), &[3, 0, 0, 0, 7], &[3, 0, 0, 0, 6]).contains("UTF-8"));
    assert!(damaged(texts(), &[3, 0, 0, 0, 7], &[8]).contains("descend"));
    assert!(damaged(texts(), &[0, 0, 0, 0, 3, 0, 0, 0, 7], &[0xff; 4]).contains("negative"));
    assert!(damaged(texts(), &[7, 0, 0, 0, 10], &[7, 0, 0, 0, 11]).contains("exceeds"));
    let lists =
        || batch_of(ListArray::from_iter_primitive::<Int32Type, _, _>([3, 4].map(|len| Some(vec![Some(9); len]))));
    assert!(damaged(lists(), &[3, 0, 0, 0, 7], &[3, 0, 0, 0, 2]).contains("non-monotonic"));
    assert!(damaged(lists(), &[3, 0, 0, 0, 7], &[3, 0, 0, 0, 8]).contains("larger than"));
    let ascii = || batch_of(StringArray::from(vec!["one", "four", "six"]));
    assert!(damaged(ascii(), &[7, 0, 0, 0, 10], &[7, 0, 0, 0, 11]).contains("exceeds"));
    assert!(damaged(batch_of(StringViewArray::from(vec!["longer than twelve"])), b"twelve", b"\xff").contains("UTF-8"));
    let coded = batch_of(DictionaryArray::<Int32Type>::from_iter(["a", "b", "c"]));
    assert!(damaged(coded, &[1, 0, 0, 0, 2, 0, 0, 0], &[3]).contains("key"));
}

#[test]
fn only_the_expected_schema_is_taken() {
    let expected = numbers(0..0).schema();
    let decoder = || Decoder::new().expect_schema(expected.clone());
    assert!(Arc::ptr_eq(decode(decoder(), messages(&[numbers(0..3)])).unwrap()[0].schema_ref(), &expected));
    let error = decode(decoder(), messages(&[batch_of(Int8Array::from(vec![1]))])).unwrap_err();
    assert!(matches!(error.problem(), Problem::UnexpectedSchema(_)));
}

#[test]
fn a_small_message_cannot_describe_a_huge_batch() {
    assert_above("max_expansion", decode(Decoder::new(), messages(&[batch_of(NullArray::new(1 << 40))])));
    assert!(decode(Decoder::new(), messages(&[batch_of(NullArray::new(1 << 20))])).is_ok());

    let view = u128::from(1_u32 << 16);
    let repeated = BinaryViewArray::new(vec![view; 1 << 13].into(), vec![Buffer::from_vec(vec![0_u8; 1 << 16])], None);
    let repeated = messages(&[batch_of(repeated)]);
    assert_above("max_expansion", decode(Decoder::new(), repeated.clone()));
    assert!(decode(Decoder::new().max_expansion(1 << 30), repeated).is_ok());
}

#[test]
fn a_batch_pays_for_what_its_dictionaries_describe() {
    let coded = || Arc::new(DictionaryArray::<Int32Type>::new(vec![0].into(), Arc::new(NullArray::new(1 << 18)))) as _;
    // A sender would leave out the values that are not used.
    let stream = |columns| {
        let batch = RecordBatch::try_from_iter_with_nullable((0..columns).map(|_| ("", coded(), true))).unwrap();
        let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
        writer.write(&batch).unwrap();
        fuzzed::messages(writer.get_ref()).map(Bytes::copy_from_slice).collect()
    };
    let decoder = || Decoder::new().max_expansion(1 << 20);
    assert_eq!(decode(decoder(), stream(1)).unwrap().len(), 1);
    assert_above("max_expansion", decode(decoder(), stream(8)));
}

#[test]
fn a_schema_is_bounded() {
    let wide = |columns| {
        let fields = (0..columns).map(|column| Field::new(format!("column {column}"), DataType::Int64, true));
        messages(&[RecordBatch::new_empty(Schema::new(Vec::from_iter(fields)).into())])
    };
    assert!(decode(Decoder::new(), wide(50_000)).is_ok());
    assert_above("max_schema_bytes", decode(Decoder::new().max_schema_bytes(4096), wide(100)));
}

#[test]
fn a_decimal_needs_a_precision_that_its_type_has() {
    let prices = Decimal128Array::from(vec![1]).with_precision_and_scale(37, 5).unwrap();
    let mut schema = messages(&[batch_of(prices)])[0].to_vec();
    let precision = schema.iter().rposition(|&byte| byte == 37).unwrap();
    schema[precision] = 200;
    assert!(decode(Decoder::new(), vec![schema.into()]).unwrap_err().to_string().contains("Decimal128(200, 5)"));
}

#[test]
fn messages_that_make_no_event_do_not_hold_a_call() {
    let ((_, server), valid) = (serve(ServerConfig::new()), messages(&[numbers(0..3)]));
    let (mut receiver, client) = (BatchReceiver::new(server.register_queue(TARGET).unwrap()), server.local_client());
    let mut channels: Vec<_> = (0..200).map(|source| client.channel(TaskId(source), TARGET).unwrap()).collect();
    for channel in &mut channels {
        channel.send(&valid[0]).unwrap();
        channel.flush(DEADLINE).unwrap();
    }
    assert!(matches!(receiver.recv_timeout(Duration::ZERO), Err(RecvError::Queue(taskwire::RecvError::TimedOut))));
    assert!(receiver.recv_async().now_or_never().is_none());
    assert!(receiver.decoder().channels() < channels.len());

    // Giving way does not put the task to sleep.
    channels[199].send(&valid[1]).unwrap();
    assert!(matches!(block_on(receiver.recv_async()), Ok(Event::Rows(_))));
}

#[test]
fn a_channels_dictionaries_are_bounded_together() {
    let coded = |first| {
        let values = Arc::new(Int64Array::from_iter_values(first..first + 1000));
        Arc::new(DictionaryArray::<Int32Type>::new((0..1000).collect(), values)) as ArrayRef
    };
    let decoder = || Decoder::new().max_dictionary_bytes(12_000);
    let replaced = [0, 1, 2].map(|first| batch_of(coded(first)));
    assert_eq!(decode(decoder(), messages(&replaced)).unwrap(), replaced);
    let both = RecordBatch::try_from_iter([("a", coded(0)), ("b", coded(1))]).unwrap();
    assert_above("max_dictionary_bytes", decode(decoder(), messages(&[both])));
}

#[test]
fn damaged_streams_give_errors_or_valid_arrays() {
    let (_, server) = serve(ServerConfig::new());
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..150 {
        let mut arbitrary = Arbitrary::new(seed);
        let intact = encode(&server, &arbitrary.stream(2, 6)).concat();
        assert!(fuzzed::receive(&intact), "seed {seed}");
        for _ in 0..60 {
            let (mut stream, rng) = (intact.clone(), &mut arbitrary.rng);
            let position = rng.usize(..stream.len());
            stream[position] = [0, 1, 0x7f, 0xff, stream[position] ^ 1, rng.u8(..)][rng.usize(..6)];
            *(if fuzzed::receive(&stream) { &mut accepted } else { &mut refused }) += 1;
        }
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
}

#[test]
fn a_schema_with_any_byte_changed_is_read_or_refused() {
    let (_, server) = serve(ServerConfig::new());
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..60 {
        let intact = encode(&server, &[RecordBatch::new_empty(Arbitrary::new(seed).schema(1))]).remove(0);
        for (position, byte) in intact.iter().enumerate() {
            for byte in [0, 0xff, byte.wrapping_add(1)].into_iter().filter(|new| new != byte) {
                let mut schema = intact.to_vec();
                schema[position] = byte;
                *(if decode(Decoder::new(), vec![schema.into()]).is_ok() { &mut accepted } else { &mut refused }) += 1;
            }
        }
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
}

#[test]
fn the_fuzzers_corpus_gives_errors_or_valid_arrays() {
    let unhex = |line: &str| {
        Vec::from_iter((0..line.len()).step_by(2).map(|at| u8::from_str_radix(&line[at..][..2], 16).unwrap()))
    };
    let verdicts: Vec<_> =
        include_str!("../../fuzz/corpus.hex").lines().map(|line| fuzzed::receive(&unhex(line))).collect();
    assert!(verdicts.contains(&true) && verdicts.contains(&false));
}

/// A long run of the fuzzer starts from these, since it would take long to invent a valid message.
#[test]
#[ignore = "writes the fuzzer's seeds"]
fn write_seeds() {
    let ((_, server), corpus) = (serve(ServerConfig::new()), concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/corpus"));
    std::fs::create_dir_all(corpus).unwrap();
    for seed in 0..2000 {
        let stream = encode(&server, &Arbitrary::new(seed).stream(2, 4)).concat();
        std::fs::write(format!("{corpus}/seed-{seed}"), stream).unwrap();
    }
}
