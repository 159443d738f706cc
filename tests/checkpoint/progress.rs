//! Event time.

use crate::rig::{Rig, input};
use taskwire::checkpoint::Event;

#[test]
fn it_is_the_least_of_all_inputs_and_never_goes_back() {
    let (mut rig, [mut a, mut b]) = Rig::new();
    a.progress(10);
    rig.expect(&[]);
    b.progress(0);
    rig.expect(&["progress 0"]);
    b.send("b1").progress(20);
    rig.expect(&["b1", "progress 10"]);
    b.progress(5);
    rig.expect(&[]);
    a.progress(u64::MAX);
    rig.expect(&["progress 20"]);
}

#[test]
fn an_ended_input_does_not_count_and_a_lost_one_does() {
    let (mut rig, [mut a, mut lost, ended]) = Rig::new();
    a.progress(30);
    lost.progress(20);
    rig.expect(&[]);
    ended.finish();
    rig.expect(&["end 2", "progress 20"]);
    lost.lose();
    rig.expect(&["lost 1"]);
    rig.aligner.remove_input(input(1));
    rig.expect(&["progress 30"]);
}

#[test]
fn an_idle_input_is_left_out_until_it_sends_a_message_or_progress() {
    let (mut rig, [mut busy, mut quiet]) = Rig::new();
    rig.aligner.mark_idle(input(1));
    busy.progress(10);
    rig.expect(&["progress 10"]);

    quiet.progress(5);
    rig.expect(&[]);
    busy.progress(20);
    rig.expect(&[]);
    rig.aligner.mark_idle(input(1));
    rig.expect(&["progress 20"]);

    quiet.send("q1");
    rig.expect(&["q1"]);
    busy.progress(30);
    rig.expect(&[]);
    quiet.progress(25);
    rig.expect(&["progress 25"]);
}

#[test]
fn an_idle_input_still_owes_its_barrier_and_stays_idle() {
    let (mut rig, [mut busy, mut quiet]) = Rig::new();
    rig.aligner.mark_idle(input(1));
    busy.marker(1).progress(10);
    rig.expect(&["started 1"]);
    quiet.marker(1);
    rig.expect(&["aligned 1", "complete 1", "progress 10"]);
}

#[test]
fn once_no_input_is_active_it_is_the_greatest_in_whatever_order_they_stopped() {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        for ending in [None, Some(0), Some(2)] {
            let (mut rig, sources) = Rig::new::<3>();
            let mut sources = sources.map(Some);
            sources.iter_mut().flatten().zip([10, 20, 30]).for_each(|(source, time)| _ = source.progress(time));
            rig.expect(&["progress 10"]);
            let mut times = Vec::new();
            for source in order {
                match sources[source].take_if(|_| ending == Some(source)) {
                    Some(source) => source.finish(),
                    None => rig.aligner.mark_idle(input(source as u32)),
                }
                while let Ok(event) = rig.aligner.try_recv() {
                    times.extend(if let Event::Progress(time) = event { Some(time) } else { None });
                }
            }
            assert_eq!(times.last(), Some(&30), "{order:?}, {ending:?}");
        }
    }
}
