//! An unaligned checkpoint restores every row once.

use crate::arbitrary::Arbitrary;
use crate::link::*;
use crate::sending::start_backlog;
use crate::support::{next, serve};
use crate::values::rows;
use arrow_array::types::Int32Type;
use arrow_array::{DictionaryArray, RecordBatch};
use taskwire::checkpoint::Input;
use taskwire::{Bytes, Delivery, ServerConfig};
use taskwire_arrow::{BatchReceiver, BatchSender, Decoder, Event};

/// Takes a checkpoint with an urgent marker, and returns the rows before its snapshot and after a restore.
fn checkpoint_and_restore(mut sender: BatchSender, mut receiver: BatchReceiver) -> Vec<RecordBatch> {
    let unsent = sender.send_urgent(b"barrier").unwrap();
    let (mut seen, Event::Urgent(urgent)) = batches(&mut receiver) else { panic!("expected the urgent marker") };
    let saved = receiver.decoder().save();
    assert!(unsent.iter().count() + urgent.overtaken().len() > 0);

    let mut decoder = Decoder::new();
    let in_flight =
        urgent.overtaken().iter().map(|payload| (Input::new(SOURCE, TARGET), Bytes::copy_from_slice(payload)));
    for (input, payload) in saved.into_iter().chain(in_flight) {
        seen.extend(decoder.replay(input, payload).unwrap());
    }
    let link = Link::new();
    let (mut channel, mut receiver) = (link.channel(SOURCE), BatchReceiver::with_decoder(link.queue(TARGET), decoder));
    unsent.iter().for_each(|payload| channel.send(payload).unwrap());
    BatchSender::new(channel).finish().unwrap();
    seen.extend(batches(&mut receiver).0);
    seen
}

#[test]
fn an_urgent_marker_accounts_for_the_backlog() {
    let link = Link::narrow();
    let (mut sender, mut receiver) = link.ends();
    let large = start_backlog(&mut sender);
    let first = batch(&mut receiver);
    let rest = checkpoint_and_restore(sender, receiver);
    assert!(rows([&first].into_iter().chain(&rest)) == rows([&large]));
}

#[test]
fn a_saved_decoder_goes_on_from_any_message() {
    let ((_, server), input) = (serve(ServerConfig::new()), Input::new(SOURCE, TARGET));
    for seed in 0..150 {
        let mut arbitrary = Arbitrary::new(seed);
        let schema = arbitrary.schema(3);
        let sent = [(); 4].map(|()| arbitrary.batch(&schema, 5));
        let (mut decoder, mut read) = (Decoder::new(), Vec::new());
        for payload in encode(&server, &sent) {
            read.extend(decoder.replay(input, payload).unwrap());
            for (input, payload) in std::mem::take(&mut decoder).save() {
                assert!(decoder.replay(input, payload).unwrap().is_none());
            }
        }
        assert!(rows(&read) == rows(&sent), "seed {seed}");
    }
}

#[test]
fn only_the_newest_of_an_inputs_channels_is_saved() {
    let ((_, server), input) = (serve(ServerConfig::new()), Input::new(SOURCE, TARGET));
    let (queue, client) = (server.register_queue(TARGET).unwrap(), server.local_client());
    let word = |turn: usize| batch_of(DictionaryArray::<Int32Type>::from_iter([&*format!("word {turn}")]));
    let mut decoder = Decoder::new();
    for turn in 0..20 {
        let mut sender = BatchSender::new(client.channel(SOURCE, TARGET).unwrap());
        sender.send(&word(turn)).and(sender.finish()).unwrap();
        while let Delivery::Batch(messages) = next(&queue) {
            decoder.decode(messages).for_each(|rows| _ = rows.unwrap());
        }
        let (mut restored, in_flight) = (Decoder::new(), encode(&server, &[word(turn)]).pop().unwrap());
        decoder.save().into_iter().for_each(|(input, payload)| _ = restored.replay(input, payload).unwrap());
        assert_eq!(restored.replay(input, in_flight).unwrap(), Some(word(turn)));
    }
}
