import asyncio
import threading

import pytest

from support.chat import turns, user
from support.daemon import eventually
from turnkeep import AsyncRuntime, InvalidArgument, Runtime


def test_calls_on_one_session_take_effect_in_the_order_they_were_started(data):
    async def main():
        async with AsyncRuntime(data) as runtime:
            chat = [user(str(n) * (20_000 if n % 7 == 0 else 1)) for n in range(60)]
            *_, page = await asyncio.gather(*map(runtime.session("s").append, chat), runtime.session("s").page())
            assert page.messages == chat

    asyncio.run(main())


def test_an_async_callback_runs_on_the_hosts_loop_and_may_call_the_session(data):
    async def main():
        async def summarised(event):
            seen.set_result(await runtime.session(event.session_id).info())

        seen = asyncio.get_running_loop().create_future()
        async with AsyncRuntime(data, on_summarised=summarised) as runtime:
            await runtime.session("s").append(turns(1))
            await runtime.session("s").commit()
            assert (await seen).commit_count == 1

    asyncio.run(main())


async def coroutine(event):
    pass


@pytest.mark.parametrize(
    "option", [{"bogus": 1}, {"sweep_seconds": "x"}, {"on_committed": 3}, {"on_summarised": coroutine}]
)
def test_a_bad_option_is_named(data, option):
    with pytest.raises(InvalidArgument, match=next(iter(option))):
        Runtime(data, **option)


def test_summarisers_that_hang_time_out_and_hold_up_no_other_session(data):
    release = threading.Event()

    def summariser(request):
        return release.wait() if "HANG" in request.prompt else "A summary."

    with Runtime(data, summariser=summariser, model_timeout_seconds=0.5) as runtime:
        for n in range(10):
            runtime.session(str(n)).append(user("HANG" if n < 9 else "fine"))
            commit = runtime.session(str(n)).commit()
        commit.wait()
        assert "TimeoutError" in eventually(lambda: runtime.session("0").info().last_error)
    release.set()


def test_a_summariser_that_is_cancelled_has_failed_like_any_other(data):
    def summariser(request):
        raise asyncio.CancelledError

    with Runtime(data, summariser=summariser) as runtime:
        runtime.session("s").append(user())
        runtime.session("s").commit()
        assert "raised" in eventually(lambda: runtime.session("s").info().last_error)
