import {
  ConflictException,
  Controller,
  Get,
  HttpCode,
  NotFoundException,
  Param,
  Post,
  UseGuards,
} from '@nestjs/common';
import { IdempotencyService, type Inspection, type ListedKey } from 'nestjs-idempotency';
import { DataSource } from 'typeorm';
import { FakeProvider, findCharge } from '../payments/fake-provider.js';
import { book, Receipt } from '../payments/ledger.js';
import { AdminGuard } from './admin.guard.js';

const MAX_LISTED = 100;

type Settlement = { outcome: 'resolved'; receipt: Receipt } | { outcome: 'forgotten' };

/** For whoever is on call. These routes see the keys of every shop. */
@Controller('admin/keys')
@UseGuards(AdminGuard)
export class AdminController {
  constructor(
    private readonly idempotency: IdempotencyService,
    private readonly provider: FakeProvider,
    private readonly database: DataSource,
  ) {}

  // #region list
  /** The keys whose process died. */
  @Get()
  async list(): Promise<ListedKey[]> {
    const keys: ListedKey[] = [];
    for await (const key of this.idempotency.list({ state: 'abandoned' })) {
      if (keys.push(key) === MAX_LISTED) break;
    }
    return keys;
  }

  @Get(':ref')
  async inspect(@Param('ref') ref: string): Promise<Inspection> {
    const found = await this.idempotency.inspect(ref, { from: 'ref' });
    if (!found) throw new NotFoundException();
    // Not the stored response, which is the shop's own data.
    return { state: found.state, expiresAt: found.expiresAt, steps: found.steps };
  }
  // #endregion

  // #region settle
  /** Settles a payment whose process died. Two calls at once are safe, since `book` writes one row for a charge. */
  @Post(':ref/settle')
  @HttpCode(200)
  async settle(@Param('ref') ref: string): Promise<Settlement> {
    const at = { from: 'ref' } as const;
    const refusal = new ConflictException('This key is not abandoned.');
    if ((await this.idempotency.inspect(ref, at))?.state !== 'abandoned') throw refusal;

    const providerKey = await this.idempotency.deriveKey(ref, 'charge', at);
    const charged = await findCharge(this.provider.url, providerKey);
    if (!charged) {
      // The provider has no charge, so let the retry run. Keys of orders and webhooks also reach
      // this branch. That is safe here, because an order writes nothing and a webhook is transactional.
      const options = { ...at, ifState: 'abandoned', keepSteps: true } as const;
      if (!(await this.idempotency.forget(ref, options))) throw refusal;
      return { outcome: 'forgotten' };
    }

    // `resolve` writes only the key, so the row comes first. After a crash between the two,
    // the key is still abandoned, and the next call finds the row.
    const receipt = await book(this.database.manager, charged);
    const isResolved = await this.idempotency.resolve(
      ref,
      { value: receipt },
      { ...at, type: Receipt },
    );
    if (!isResolved) throw refusal;
    return { outcome: 'resolved', receipt };
  }
  // #endregion
}
