import {
  BadRequestException,
  Body,
  Controller,
  Delete,
  Inject,
  Injectable,
  NotFoundException,
  Param,
  Post,
  Session,
  UnauthorizedException,
  UseGuards,
  type CanActivate,
  type ExecutionContext,
  type RawBodyRequest,
} from '@nestjs/common';
import { CommandHandler } from '@nestjs/cqrs';
import { ThrottlerGuard } from '@nestjs/throttler';
import type { Request } from 'express';
import { ClsService } from 'nestjs-cls';
import {
  IdempotencyModule,
  IdempotencyService,
  Idempotent,
  IdempotentWebhook,
  type CallContext,
  type ReplayedResponse,
} from 'nestjs-idempotency';
import Stripe from 'stripe';

/** The app's own code, which these recipes call. */
export abstract class Shop {
  abstract accountOf(apiKey: unknown): Promise<string>;
  abstract hasOrder(id: unknown): Promise<boolean>;
  abstract spendToken(token: unknown): Promise<boolean>;
  abstract act(what: string, on: unknown): Promise<{ id: string; ok: boolean }>;
}

export const WEBHOOK_SECRET = 'whsec_example';
let signatures = 0;
const signUrl = (id: string): string => `https://files.example/${id}?signature=${++signatures}`;

export const tenantsFromCls = () =>
  // #region tenant
  IdempotencyModule.forRootAsync({
    inject: [ClsService],
    useFactory: (cls: ClsService) => ({ strict: true, tenant: () => cls.get<string>('tenant') }),
  });
// #endregion

export class ShipOrder {
  constructor(readonly orderId: string) {}
}

@CommandHandler(ShipOrder)
export class ShipOrderHandler {
  constructor(private readonly shop: Shop) {}

  @Idempotent({ key: 'orderId', process: 'ship' }) // each tenant may have its own order 1
  async execute({ orderId }: ShipOrder) {
    return this.shop.act('ship', orderId);
  }
}

type Member = { user?: { organisation: string } };

export const tenantsFromUser = () =>
  IdempotencyModule.forRoot({
    strict: true, // anything but a route is refused until it has a tenant of its own
    tenant: (context) =>
      context?.getType() === 'http' &&
      context.switchToHttp().getRequest<Member>().user?.organisation,
  });

export const scopeFromApiKey = () =>
  // #region lookup
  IdempotencyModule.forRootAsync({
    inject: [Shop],
    useFactory: (shop: Shop) => ({
      scope: ({ headers }: Request) => shop.accountOf(headers['x-api-key']),
    }),
  });
// #endregion

/** Leaves replays uncounted, and so not limited at all. The sign-in guard must come before it. */
@Injectable()
export class RetryFriendlyThrottler extends ThrottlerGuard {
  @Inject() private readonly idempotency!: IdempotencyService;

  protected override shouldSkip(context: ExecutionContext) {
    return this.idempotency.willReplay(context);
  }
}

@Injectable()
export class OwnsOrder implements CanActivate {
  constructor(
    private readonly idempotency: IdempotencyService,
    private readonly shop: Shop,
  ) {}

  // #region ownership
  async canActivate(context: ExecutionContext) {
    if (await this.idempotency.willReplay(context)) return true; // the first request deleted it
    const { params } = context.switchToHttp().getRequest<Request>();
    if (!(await this.shop.hasOrder(params.id))) throw new NotFoundException();
    return true;
  }
  // #endregion
}

/** A retry has the token that its first request has spent. */
@Injectable()
export class OneTimeToken implements CanActivate {
  constructor(
    private readonly idempotency: IdempotencyService,
    private readonly shop: Shop,
  ) {}

  async canActivate(context: ExecutionContext) {
    const { headers } = context.switchToHttp().getRequest<Request>();
    return (await this.idempotency.willReplay(context)) || this.shop.spendToken(headers['x-token']);
  }
}

// #region signature
export class StripeSignature implements CanActivate {
  canActivate(context: ExecutionContext) {
    const { rawBody, headers } = context.switchToHttp().getRequest<RawBodyRequest<Request>>();
    if (!rawBody) throw new BadRequestException('No body, or the app lacks rawBody: true.');
    try {
      Stripe.webhooks.constructEvent(rawBody, headers['stripe-signature'] ?? '', WEBHOOK_SECRET);
      return true;
    } catch {
      throw new UnauthorizedException();
    }
  }
}
// #endregion

type UserSession = { userId?: string };

@Controller()
export class ShopController {
  constructor(private readonly shop: Shop) {}

  @Delete('orders/:id')
  @UseGuards(OwnsOrder)
  @Idempotent()
  remove(@Param('id') id: string) {
    return this.shop.act('delete', id);
  }

  @Post('transfers')
  @UseGuards(OneTimeToken)
  @Idempotent()
  transfer(@Body() transfer: object) {
    return this.shop.act('transfer', transfer);
  }

  // Anyone who repeats the key and the body gets a session, so the body must have the password.
  @Post('sign-up')
  @Idempotent({
    scope: false, // the retry may be signed in, though the first request was not
    ttl: '10m',
    onReplay({ status, body }: ReplayedResponse, context: CallContext) {
      const { session } = context.switchToHttp().getRequest<{ session: UserSession }>();
      if (status === 201) session.userId = (JSON.parse(String(body)) as { id: string }).id;
    },
  })
  async signUp(@Body() credentials: object, @Session() session: UserSession) {
    const user = await this.shop.act('sign up', credentials);
    session.userId = user.id;
    return user;
  }

  // #region signed-url
  @Post('exports')
  @Idempotent({
    onReplay(response: ReplayedResponse) {
      if (response.status !== 201) return;
      const { id } = JSON.parse(String(response.body)) as { id: string };
      return { ...response, body: JSON.stringify({ id, url: signUrl(id) }) };
    },
  })
  // #endregion
  async export() {
    const { id } = await this.shop.act('export', undefined);
    return { id, url: signUrl(id) };
  }

  // #region webhook
  @Post('webhooks/stripe')
  @UseGuards(StripeSignature)
  @IdempotentWebhook({ sender: 'stripe', tenant: false })
  async receive(@Body() { data }: Stripe.PaymentIntentSucceededEvent) {
    const { orderId } = data.object.metadata;
    if (!(await this.shop.hasOrder(orderId))) throw new NotFoundException(); // Stripe sends it again
    await this.shop.act('mark paid', orderId);
  }
  // #endregion
}

@Injectable()
export class Billing {
  constructor(private readonly shop: Shop) {}

  @Idempotent({ key: 'id', process: 'charge', recordIf: ({ ok }: { ok: boolean }) => ok })
  async charge(invoice: { id: string }) {
    return this.shop.act('charge', invoice); // { ok: false } is returned, and a retry runs again
  }
}
