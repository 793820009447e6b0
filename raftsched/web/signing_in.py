"""Signs in and out. The token is kept in a cookie that scripts cannot read."""

from aiohttp import web

from raftsched.errors import Unauthenticated
from raftsched.web.rendering import render
from raftsched.web.visit import Visit, redirect


async def ask_for_token(visit: Visit) -> web.Response:
    return await render("sign-in", visit)


async def sign_in(visit: Visit) -> web.Response:
    visit.token = visit.form.get("token", "").strip()
    if not visit.token:
        raise Unauthenticated("a token is needed")
    await visit.identify()
    answer = redirect(visit.back)
    answer.set_cookie(
        visit.cookie_name,
        visit.token,
        httponly=True,
        samesite="Strict",
        secure=visit.request.secure,
    )
    return answer


async def sign_out(visit: Visit) -> web.Response:
    answer = redirect("/")
    answer.del_cookie(visit.cookie_name)
    return answer
