//! The timeline: zooming, panning, choosing an instant, and single allocations up close.

use std::{ops::Range, time::Duration};

use leptos::{ev, html, prelude::*};
use whyoom_analyzer_wasm::queries::{Draw, Drawing, Stacking};
use whyoom_model::digest::{Role, ratio};
use whyoom_report::{
    views::timeline::{describe_column, outline},
    words::{self, size},
};
use whyoom_trace::{Phase, Position};

use super::{blocks, moment};
use crate::{
    app::{App, Shown},
    chart::{
        axis::{self, Axis},
        canvas::Canvas,
        legend::swatch,
        palette,
        timeline::{self, LEFT, Scene},
    },
    client,
    spot::{STACKINGS, Spot},
    widgets::{self, choice, note},
};

const COLUMNS: usize = 1200;
/// The table of allocations waits this long for a zoom to pause. With hundreds of rows, it is too
/// slow to build in each frame.
const LIST_DELAY: Duration = Duration::from_millis(120);
const ZOOM: f64 = 2.0;
const PAN: f64 = 0.2;
/// A press that moves less than this is a click.
const CLICK_PIXELS: f64 = 4.0;
const TABS_OF_AN_INSTANT: [&str; 3] = ["modules", "moment", "allocator"];
const HELP: &str = "Click to see what is alive. Drag to pan. Zoom with Ctrl and the wheel, or with + and -; the arrow keys pan.";

/// Where the pointer went down, and the range that was in view then.
#[derive(Clone)]
struct Press {
    x: f64,
    fraction: f64,
    range: Range<Position>,
    /// It has moved far enough to be a drag, and no click.
    has_moved: bool,
}

/// A colour and a name for each series that has any bytes.
pub fn legend(Drawing { timeline, grouping, .. }: &Drawing) -> Vec<(&'static str, String)> {
    let used = timeline.series.iter().enumerate().filter(|(index, _)| {
        timeline.columns.iter().any(|column| column.bytes.get(*index) > Some(&0))
    });
    used.map(|(index, name)| {
        (palette::of_series(*grouping, index, timeline.series.len()), name.to_string())
    })
    .collect()
}

pub fn view(app: App, shown: Signal<Shown>, repaint: Trigger) -> AnyView {
    let at = shown.read().at;
    let end = Memo::new(move |_| shown.read().run.digest.end.max(1));
    let has_clock = Memo::new(move |_| shown.read().run.digest.ticks.len() > 1);
    let range = app.part(move |spot| {
        spot.range.clone().filter(|range| range.end <= end.get()).unwrap_or(0..end.get())
    });
    let (stacking, by_time, instant) = (
        app.part(Spot::stacking),
        app.part(move |spot| spot.by_time && has_clock.get()),
        app.instant(shown),
    );
    let round = RwSignal::new(0);
    let drawing = client::watch(move || {
        Some(Draw {
            at,
            range: range.get(),
            stacking: stacking.get(),
            round: round.get(),
            columns: COLUMNS,
            end: end.get(),
        })
    });
    let whole = client::watch(move || {
        Some(Draw {
            at,
            range: 0..end.get(),
            stacking: Stacking::Role,
            round: round.get(),
            columns: COLUMNS,
            end: end.get(),
        })
    });
    Effect::new(move || {
        if [drawing.get(), whole.get()].into_iter().flatten().flatten().any(|it| it.is_rough) {
            *round.write() += 1;
        }
    });
    let settled = RwSignal::new(None);
    let mut settle = debounce(LIST_DELAY, move |drawing| drop(settled.try_set(drawing)));
    Effect::new(move || settle(drawing.get().and_then(Result::ok)));
    let (main, strip) = (NodeRef::<html::Canvas>::new(), NodeRef::<html::Canvas>::new());
    let (is_glimpsing, sorting) = (RwSignal::new(false), blocks::by_birth());
    let glimpse = moment::glimpse(app, shown, is_glimpsing);
    let with_axis = move |work: &mut dyn FnMut(&Shown, Axis)| {
        shown.with(|shown| {
            work(
                shown,
                Axis {
                    range: range.get(),
                    ticks: by_time.get().then_some(&shown.run.digest.ticks[..]),
                },
            )
        });
    };
    // When the range changes, the last answer is stretched to it at once. The picture sharpens when
    // the new answer arrives. Before the first, it is an outline of the steps' peaks.
    Effect::new(move || {
        repaint.track();
        let Some(element) = main.get() else { return };
        let (drawing, mark) = match drawing.get() {
            Some(Ok(drawing)) => (drawing, "data-drawn"),
            _ => {
                let timeline = shown.read().device().map(outline).unwrap_or_default();
                (Drawing { timeline, is_rough: true, ..Drawing::default() }.into(), "data-outlined")
            }
        };
        with_axis(&mut |shown, axis| {
            let (Some(canvas), Some(device)) = (Canvas::cleared(&element), shown.device()) else {
                return;
            };
            let (timeline, digest) =
                (&drawing.timeline.slice(axis.range.clone(), COLUMNS), &shown.run.digest);
            let finding =
                shown.run.report.findings.first().filter(|finding| finding.device == device.device);
            let (grouping, capacity) = (drawing.grouping, shown.capacity());
            timeline::draw(
                &canvas,
                &Scene {
                    axis,
                    timeline,
                    grouping,
                    steps: &drawing.steps,
                    digest,
                    device,
                    capacity,
                    finding,
                    instant: instant.get(),
                    is_first_look: false,
                },
            );
            let _ = element.toggle_attribute_with_force("data-rough", drawing.is_rough);
            let _ = element.set_attribute(mark, &format!("{:?}", range.get()));
        });
    });
    Effect::new(move || {
        repaint.track();
        if let (Some(canvas), Some(Ok(whole))) =
            (strip.get().and_then(|element| Canvas::cleared(&element)), whole.get())
        {
            timeline::draw_overview(&canvas, &whole.timeline, end.get(), &range.get());
        }
    });

    let move_view = move |from: Range<Position>, factor, around, shift| {
        app.spot.update(|spot| spot.range = axis::moved(&from, factor, around, shift, end.get()))
    };
    let fraction = move |event: &ev::MouseEvent| {
        (f64::from(event.offset_x()) - LEFT)
            / timeline::plot_width(main.get().map_or(0.0, |one| one.client_width().into()))
    };
    let zoom = move |factor| {
        let (now, focus) =
            (range.get(), instant.get().unwrap_or(shown.with(Shown::worst_position)));
        move_view(
            now.clone(),
            factor,
            if now.contains(&focus) || now.end == focus {
                ratio(focus - now.start, now.end - now.start)
            } else {
                0.5
            },
            0.0,
        );
    };
    let column_at = move |fraction: f64| {
        let mut position = 0;
        with_axis(&mut |_, axis| position = axis.position(fraction));
        let drawing = drawing.get()?.ok()?;
        let column = drawing.timeline.columns.iter().find(|column| column.end >= position)?.clone();
        Some((drawing, column))
    };
    let (press, readout) = (StoredValue::new(None::<Press>), RwSignal::new(HELP.to_owned()));
    let on_move = move |event: ev::PointerEvent| {
        let held = press.get_value().filter(|_| event.buttons() > 0);
        match held {
            Some(at)
                if at.has_moved || (f64::from(event.offset_x()) - at.x).abs() > CLICK_PIXELS =>
            {
                press.set_value(Some(Press { has_moved: true, ..at.clone() }));
                move_view(at.range, 1.0, 0.0, at.fraction - fraction(&event));
            }
            _ => {
                readout.set(column_at(fraction(&event)).map_or(HELP.into(), |(drawing, column)| {
                    describe_column(&drawing.timeline, &column)
                }))
            }
        }
    };
    let choose = move |fraction| {
        let chosen = column_at(fraction).map(|(_, column)| column.peak_at);
        is_glimpsing.set(true);
        app.spot.update(|spot| {
            spot.instant = chosen;
            if !TABS_OF_AN_INSTANT.contains(&&*spot.tab) {
                spot.tab = "moment".into();
            }
        });
    };
    let shows_an_instant = app.part(|spot| TABS_OF_AN_INSTANT.contains(&&*spot.tab));
    Effect::new(move |_| {
        if !shows_an_instant.get() {
            is_glimpsing.set(false);
        }
    });
    let on_press = move |event: ev::PointerEvent| {
        let (x, fraction) = (event.offset_x().into(), fraction(&event));
        press.set_value(Some(Press { x, fraction, range: range.get(), has_moved: false }));
    };
    let on_release = move |event: ev::PointerEvent| {
        if let Some(Press { has_moved: false, .. }) = press.try_update_value(Option::take).flatten()
        {
            choose(fraction(&event));
        }
    };
    let on_wheel = move |event: ev::WheelEvent| {
        if event.ctrl_key() || event.meta_key() {
            event.prevent_default();
            move_view(
                range.get(),
                (event.delta_y().clamp(-60.0, 60.0) / 150.0).exp(),
                fraction(&event).clamp(0.0, 1.0),
                0.0,
            );
        }
    };
    let on_key = move |event: ev::KeyboardEvent| {
        match event.key().as_str() {
            "+" | "=" => zoom(1.0 / ZOOM),
            "-" => zoom(ZOOM),
            "ArrowLeft" => move_view(range.get(), 1.0, 0.0, -PAN),
            "ArrowRight" => move_view(range.get(), 1.0, 0.0, PAN),
            "0" | "Home" => move_view(0..end.get(), 1.0, 0.0, 0.0),
            "Enter" => choose(0.5),
            _ => return,
        }
        event.prevent_default();
    };
    let on_strip = move |event: ev::PointerEvent| {
        let now = range.get();
        if event.buttons() > 0 {
            move_view(
                now.clone(),
                1.0,
                0.0,
                (fraction(&event) * end.get() as f64 - (now.start + now.end) as f64 / 2.0)
                    / (now.end - now.start) as f64,
            );
        }
    };
    let choose_grouping =
        move |index: usize| app.spot.update(|spot| spot.stack_by = STACKINGS[index].1);
    let axis_choice = move || {
        has_clock.get().then(|| {
            let choose = move |index| app.spot.update(|spot| spot.by_time = index == 1);
            let chosen = Signal::derive(move || by_time.get().into());
            choice("Axis", vec!["steps".into(), "time".into()], chosen, choose)
        })
    };
    let allocations = move || {
        let drawing = settled.get().filter(|one| !one.allocations.is_empty())?;
        Some(blocks::in_view(at.run, drawing.allocations.clone(), range.get_untracked(), sorting))
    };
    let stack_by = app.part(|spot| spot.stack_by);
    let chosen_grouping = Signal::derive(move || {
        STACKINGS.iter().position(|one| one.1 == stack_by.get()).unwrap_or(0)
    });
    view! {
        <section class="card" aria-label="Timeline">
            <div class="row">
                {choice("Stack by", STACKINGS.map(|one| one.0.into()).into(), chosen_grouping, choose_grouping)}
                {axis_choice}
                {moment::only_module(app, Spot::stacked_module)}
                <span class="push">
                    <button aria-label="Zoom in" on:click=move |_| zoom(1.0 / ZOOM)>"+"</button>" "
                    <button aria-label="Zoom out" on:click=move |_| zoom(ZOOM)>"−"</button>" "
                    <button on:click=move |_| move_view(0..end.get(), 1.0, 0.0, 0.0)>"Whole run"</button>
                </span>
            </div>
            <canvas id="timeline" node_ref=main tabindex="0" role="img" aria-label=format!("Memory over time. {HELP}")
                on:pointerdown=on_press
                on:pointermove=on_move on:pointerup=on_release on:pointerleave=move |_| readout.set(HELP.into())
                on:wheel=on_wheel on:keydown=on_key></canvas>
            <canvas id="overview" node_ref=strip aria-hidden="true" on:pointerdown=on_strip on:pointermove=on_strip></canvas>
            {move || widgets::answered(drawing.get(), |drawing| shown.with_untracked(|shown| full_legend(shown, &drawing)))}
            <p class="muted readout">{readout}</p>
            {glimpse}
            {allocations}
        </section>
    }
    .into_any()
}

fn full_legend(shown: &Shown, drawing: &Drawing) -> AnyView {
    let meaning = |name: &str| {
        Role::ALL.into_iter().find(|&role| words::role(role) == name).map(words::role_meaning)
    };
    let series = legend(drawing)
        .into_iter()
        .map(|(colour, name)| view! { <li title=meaning(&name)>{swatch(colour, &name)}</li> });
    let device = shown.device();
    let columns = &drawing.timeline.columns;
    let phases = [
        (Phase::DataLoader, "loading"),
        (Phase::Forward, "forward"),
        (Phase::Backward, "backward"),
        (Phase::Optimizer, "optimizer"),
    ];
    let phases = phases.into_iter().filter(|(phase, _)| {
        timeline::shows_phases(&drawing.steps)
            && columns.iter().any(|column| column.phase == *phase)
    });
    let phase_entry = |(phase, name): (Phase, &'static str)| {
        view! { <li><span class="swatch strip" style:background=palette::of_phase(phase)></span>{name}</li> }
    };
    let phases: Vec<_> = phases.map(phase_entry).collect();
    let lines = [
        (
            "hatched",
            "dead, above the needed".into(),
            "Alive, and never read again. It is drawn where reads were watched.",
            columns.iter().any(|column| column.needed.is_some()),
        ),
        (
            "solid",
            "reserved".into(),
            "What PyTorch has taken from the driver: allocated, plus its cache.",
            device.is_some_and(|one| !one.device.is_host()),
        ),
        (
            "dotted",
            "nvidia-smi".into(),
            "Reserved, plus the CUDA context and other processes.",
            device.is_some_and(|one| one.outside.is_some_and(|reading| reading.outside() > 0)),
        ),
        (
            "dashed",
            format!("capacity {}", size(shown.capacity().unwrap_or(0))),
            "The device's size. It is drawn when memory comes near it.",
            shown.capacity().is_some(),
        ),
    ];
    let line_entry = |(class, name, meaning, is_drawn): (_, String, _, bool)| {
        let class = format!("swatch {class}");
        is_drawn.then(|| view! { <li title=meaning><span class=class></span>{name}</li> })
    };
    let lines = lines.into_iter().filter_map(line_entry);
    view! {
        <ul class="legend">
            {series.collect_view()}{lines.collect_view()}
            {(shown.run.digest.collection_count > 0).then(|| view! { <li>"▲ garbage collection"</li> })}
        </ul>
        {(!phases.is_empty()).then(|| view! { <ul class="legend" id="phases"><li class="muted">"The strip below:"</li>{phases}</ul> })}
        {drawing.note.as_deref().map(note)}
    }
    .into_any()
}
